//! Fingerprints the sources, so that a cached kernel never outlives the code that made it.

use std::hash::{DefaultHasher, Hash, Hasher};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut hasher = DefaultHasher::new();
    for path in glob::glob("src/**/*.rs")? {
        std::fs::read(path?)?.hash(&mut hasher);
    }
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-env=LOSSHEAD_SOURCE_HASH={:016x}", hasher.finish());
    Ok(())
}

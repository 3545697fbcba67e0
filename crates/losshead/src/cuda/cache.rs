//! Compiled kernels on disk. Any fault here costs a compilation and nothing more.
//!
//! An entry is the CRC-32 of the rest (little-endian), the key, a NUL, and the cubin.

use crate::Result;
use etcetera::BaseStrategy;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Where compiled kernels and the autotuner's winners are kept: `$LOSSHEAD_CACHE_DIR`, or `losshead` in the user's cache folder.
pub fn kernel_cache_dir() -> Option<PathBuf> {
    match env::var_os("LOSSHEAD_CACHE_DIR") {
        Some(folder) if !folder.is_empty() => Some(folder.into()),
        _ => Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("losshead")),
    }
}

/// The cubin stored under `key`, or else the one from `build`, which is then stored.
pub fn get_or_build(folder: Option<&Path>, key: &str, build: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let Some(folder) = folder else { return build() };
    let name = BuildHasherDefault::<DefaultHasher>::default().hash_one(key);
    let path = folder.join(format!("{name:016x}.kernel"));
    if let Some(cubin) = read(&path, key) {
        return Ok(cubin);
    }
    let cubin = build()?;
    // A folder that cannot be written only means that the next process compiles too.
    let _ = write(&path, key, &cubin);
    Ok(cubin)
}

fn read(path: &Path, key: &str) -> Option<Vec<u8>> {
    let entry = fs::read(path).ok()?;
    let (checksum, body) = entry.split_first_chunk()?;
    let cubin = body.strip_prefix(key.as_bytes())?.strip_prefix(b"\0")?;
    (u32::from_le_bytes(*checksum) == crc32fast::hash(body)).then(|| cubin.to_vec())
}

fn write(path: &Path, key: &str, cubin: &[u8]) -> io::Result<()> {
    let body = [key.as_bytes(), b"\0", cubin].concat();
    write_whole(path, &[&crc32fast::hash(&body).to_le_bytes(), &body[..]].concat())
}

/// The file appears by a rename, so a racing reader sees all of it or none.
pub fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fetch(folder: &Path, key: &str, built: &[u8]) -> Vec<u8> {
        get_or_build(Some(folder), key, || Ok(built.to_vec())).unwrap()
    }

    fn only_entry(folder: &Path) -> PathBuf {
        let entries: Vec<_> = fs::read_dir(folder).unwrap().collect();
        assert_eq!(entries.len(), 1);
        entries[0].as_ref().unwrap().path()
    }

    #[test]
    fn an_entry_is_built_once_for_each_key() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(fetch(folder.path(), "a", b"first"), b"first");
        assert_eq!(fetch(folder.path(), "a", b"second"), b"first");
        assert_eq!(fetch(folder.path(), "b", b"third"), b"third");
    }

    #[test]
    fn every_cut_and_every_changed_byte_is_rebuilt_and_repaired() {
        let folder = tempfile::tempdir().unwrap();
        fetch(folder.path(), "key", b"stale");
        let path = only_entry(folder.path());
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            for damaged in [&whole[..at], &changed] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(fetch(folder.path(), "key", b"fresh"), b"fresh");
                assert_eq!(fetch(folder.path(), "key", b"unused"), b"fresh");
            }
        }
    }

    #[test]
    fn a_folder_that_cannot_be_made_still_gives_the_kernel() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(fetch(&file.path().join("cache"), "key", b"built"), b"built");
    }

    #[test]
    fn racing_writers_never_show_a_partial_entry() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("entry");
        write(&path, "key", &[0; 1 << 16]).unwrap();
        std::thread::scope(|scope| {
            for byte in 0..4 {
                let path = &path;
                scope.spawn(move || {
                    for _ in 0..50 {
                        write(path, "key", &[byte; 1 << 16]).unwrap();
                        assert_eq!(read(path, "key").unwrap().len(), 1 << 16);
                    }
                });
            }
        });
        only_entry(folder.path());
    }
}

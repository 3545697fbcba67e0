//! `losshead info`.

use losshead::cpu::InstructionSet;

pub fn report() -> String {
    let sets: Vec<_> = InstructionSet::available().map(|set| set.to_string()).collect();
    let mut lines = vec![
        line("losshead", env!("CARGO_PKG_VERSION")),
        line("cpu", format!("{} threads; {}", rayon::current_num_threads(), sets.join(", "))),
    ];
    lines.extend(cuda());
    lines.join("\n")
}

fn line(name: &str, text: impl std::fmt::Display) -> String {
    format!("{name:<13} {text}")
}

#[cfg(feature = "cuda")]
fn cuda() -> Vec<String> {
    use losshead::cuda::{LibraryInfo, cublaslt_info, cudnn_info, driver_info, gpus, kernel_cache_dir, nvrtc_info};
    let library = |name, found: losshead::Result<LibraryInfo>| match found {
        Ok(LibraryInfo { path, version: (major, minor), .. }) => {
            line(name, format!("version {major}.{minor} ({})", path.display()))
        }
        Err(error) => line(name, format!("missing: {error}")),
    };
    let gpus = gpus().unwrap_or_default().into_iter().enumerate().map(|(ordinal, gpu)| {
        line(&format!("cuda:{ordinal}"), format!("{}; sm_{}; {} GiB", gpu.name, gpu.architecture, gpu.memory >> 30))
    });
    let cache = kernel_cache_dir().map_or("none: set LOSSHEAD_CACHE_DIR".into(), |folder| folder.display().to_string());
    gpus.chain([
        library("driver", driver_info()),
        library("nvrtc", nvrtc_info()),
        library("cublaslt", cublaslt_info()),
        library("cudnn", cudnn_info()),
        line("kernel cache", cache),
    ])
    .collect()
}

#[cfg(not(feature = "cuda"))]
fn cuda() -> Vec<String> {
    vec![line("cuda", "missing: this build has no `cuda` feature")]
}

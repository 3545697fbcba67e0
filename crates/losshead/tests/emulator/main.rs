//! The real CUDA plans, host logic included, on an emulated driver.
//!
//! The C++ beside this file is built into stand-ins for the driver, NVRTC, cuBLASLt and cuDNN. Once they are
//! in the process, the library and cudarc find them by name, so neither needs a hook.

mod missing;
#[path = "../suite/mod.rs"]
mod suite;
mod tuning;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;
use std::sync::Once;
use suite::Rig;

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/emulator");

/// Names the library whose stand-in is empty. Left out, it would be found in a toolkit.
const LACKING: &str = "LOSSHEAD_TEST_LACKING";

fn install() {
    // Cached kernels hold the prelude too, so each version of it has its own folder.
    let mut hasher = DefaultHasher::new();
    [include_str!("prelude.h"), include_str!("floats.h"), include_str!("machine.h"), include_str!("nvrtc.cpp")]
        .hash(&mut hasher);
    let lacking = std::env::var(LACKING).ok();
    lacking.is_some().hash(&mut hasher);
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("emulator-{:x}", hasher.finish()));
    std::fs::create_dir_all(&cache).unwrap();
    // Winners from an earlier run would spare this one its races.
    let _ = std::fs::remove_file(cache.join("tuning-1.json"));
    // SAFETY: every other test thread waits for this function before it does anything.
    unsafe { std::env::set_var("LOSSHEAD_CACHE_DIR", &cache) };

    let built = tempfile::tempdir_in(&cache).unwrap();
    let driver = built.path().join("libcuda.so.1");
    let forward = vec!["-Wl,--no-as-needed", driver.to_str().unwrap()];
    let libraries = [
        ("libcuda.so.1", vec!["driver.cpp", "machine.cpp", "cublaslt.cpp", "cudnn.cpp"]),
        ("libcuda.so", forward.clone()),
        ("libcublasLt.so.13", forward.clone()),
        ("libcudnn.so.9", forward.clone()),
        ("libcudnn_adv.so.9", forward),
        ("libnvrtc.so.13", vec!["nvrtc.cpp"]),
    ];
    for (name, inputs) in libraries {
        let path = built.path().join(name);
        let is_lacking = lacking.as_ref().is_some_and(|it| name.starts_with(it));
        let inputs = if is_lacking { vec!["-xc++", "/dev/null"] } else { inputs };
        let status = Command::new("c++")
            .current_dir(SOURCES)
            .args([
                "-std=c++20",
                "-O1",
                "-Wall",
                "-Werror",
                "-U_FORTIFY_SOURCE",
                "-fcf-protection=none",
                "-shared",
                "-fPIC",
            ])
            .args([
                format!("-DSOURCE_FOLDER={SOURCES:?}"),
                format!("-DBUILD_FOLDER={cache:?}"),
                format!("-Wl,-soname,{name}"),
            ])
            .args(inputs)
            .arg("-o")
            .arg(&path)
            .status()
            .expect("the emulator needs a C++ compiler named c++");
        assert!(status.success(), "{name} did not build");
        // As in a process that has imported torch, the library must find this one itself.
        if name != "libcudnn_adv.so.9" {
            // SAFETY: the stand-ins have no initialisers that need anything of us.
            std::mem::forget(unsafe { Library::open(Some(&path), RTLD_NOW | RTLD_GLOBAL) }.unwrap());
        }
    }
    let _ = losshead::cuda::cudnn_info();
}

fn gpu(ordinal: usize) -> Rig {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(install);
    Rig::cuda(ordinal)
}

suite::everywhere!([gpu(0)]);
suite::on_cuda!([gpu(0)]);

#[test]
fn a_second_and_older_gpu_works_whichever_context_is_current() {
    let (second, first) = (gpu(1), gpu(0));
    let case = suite::ctc::Case::random(1, [20, 3, 9], 5).with_dtype(losshead::DType::Bf16);
    assert_eq!(second.plan(&case).sku().architecture, "sm_75");
    suite::ctc::assert_matches(&second, &case);
    suite::margin::random::margin_with_any_number_of_labels_matches_the_reference(&second);
    suite::matmul::cuda::matmul_names_what_an_old_gpu_lacks(&second);
    suite::ctc::cuda::devices_do_not_mix(&first, &second);
}

#[test]
fn the_parts_of_cudnn_come_from_one_folder() {
    gpu(0);
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let folder = |name| maps.lines().find_map(|line| line.split_once(name)?.0.split_once('/')).unwrap().1;
    assert_eq!(folder("libcudnn_adv.so.9"), folder("libcudnn.so.9"));
}

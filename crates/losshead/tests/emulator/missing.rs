//! A machine that lacks one of NVIDIA's libraries. Each case has a process of its own.

use super::suite::ctc::{Case, assert_matches};
use super::suite::{Rig, matmul};
use super::{LACKING, gpu, install};
use losshead::cpu::InstructionSet;
use losshead::{Backend, DType, Device, Error, Precision, Preference, ctc};
use std::process::Command;

#[test]
fn each_missing_library_is_named_and_spares_what_does_not_need_it() {
    let Ok(lacking) = std::env::var(LACKING) else {
        let name = std::thread::current().name().unwrap().to_owned();
        for library in ["libcuda.so", "libnvrtc", "libcublasLt", "libcudnn"] {
            let child =
                Command::new(std::env::current_exe().unwrap()).arg(&name).env(LACKING, library).output().unwrap();
            let report = String::from_utf8_lossy(&child.stdout);
            assert!(report.contains(" 1 passed"), "{report}");
        }
        return;
    };
    let (case, cpu) = (Case::random(0, [9, 2, 5], 3), Rig::cpu(InstructionSet::fastest()));
    let plan_ctc = |preference| ctc::Plan::new(*cpu.plan(&case).problem(), Device::Cuda(0), preference).map(drop);
    let (failure, word, spared) = match &*lacking {
        "libcuda.so" => {
            install();
            (plan_ctc(Preference::default()), "driver", cpu)
        }
        "libnvrtc" => {
            gpu(0);
            (plan_ctc(Preference::default()), "NVRTC", cpu)
        }
        "libcublasLt" => {
            let rig = gpu(0);
            (matmul::Case::linear(DType::F32, [2, 3, 4]).load(&rig).plan(&rig).map(drop), "cuBLASLt", rig)
        }
        _ => {
            let (rig, cudnn) = (gpu(0), Preference::default().with_backend(Backend::Cudnn));
            (plan_ctc(cudnn.with_precision(Precision::Reduced)), "cuDNN", rig)
        }
    };
    let Err(Error::Unavailable(message)) = failure else { panic!("{failure:?}") };
    assert!(message.contains(word) && message.contains("install"), "{message}");
    assert_matches(&spared, &case);
}

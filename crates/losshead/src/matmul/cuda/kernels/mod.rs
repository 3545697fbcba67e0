//! The kernels that go before and after cuBLASLt's.

mod copy;
mod finish;

pub use copy::{CopyJob, CopyKernel};
pub use finish::{Addend, FinishJob, FinishKernel};

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::cuda::FP8_ARCHITECTURE;
    use crate::cuda::compile::tests::{assert_compile, assert_compile_from};

    #[test]
    #[ignore = "needs NVRTC; scripts/check runs it"]
    fn every_variant_compiles_for_every_architecture() {
        assert_compile([1, 2, 4, 8].map(CopyKernel::Elements));
        assert_compile([CopyKernel::Transpose, CopyKernel::Vectors]);
        let finishes = |dtypes: &[DType]| dtypes.iter().map(|&dtype| FinishKernel { dtype }).collect::<Vec<_>>();
        assert_compile(finishes(DType::FLOATS));
        assert_compile_from(FP8_ARCHITECTURE, finishes(DType::FP8));
    }
}

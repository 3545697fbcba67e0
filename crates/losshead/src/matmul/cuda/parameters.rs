//! A product in cuBLASLt's terms. All of this is plain arithmetic.
//!
//! The library is column-major, so it sees our `D = A W^T` as `D^T = W A^T`: its A is our W, its
//! B is our A, and its rows are our columns.

use crate::matmul::problem::{ALIGNMENT, Activation, Scaling};
use crate::matmul::product::{Factor, Operand, Product};
use crate::{DType, Precision};
use std::ffi::c_int;

/// `cudaDataType_t`.
pub fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F64 => 1,
        DType::F16 => 2,
        DType::Bf16 => 14,
        DType::F8E4M3 => 28,
        DType::F8E5M2 => 29,
        _ => 0,
    }
}

/// `cublasComputeType_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compute {
    F32 = 68,
    F64 = 70,
    Tf32 = 77,
}

/// `cublasLtMatmulMatrixScale_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleMode {
    Scalar = 0,
    OuterVector = 3,
    Vector128 = 4,
    Block128x128 = 5,
}

/// Where the descriptor keeps an address: `cublasLtMatmulDescAttributes_t`.
pub const POINTERS: [c_int; 5] = [8, 17, 18, 20, 21];

/// The operands that go in [`POINTERS`].
pub fn pointers(product: &Product) -> [Option<Operand>; 5] {
    let scales = |factor: Factor| Some(factor.scale?.1);
    [product.bias, scales(product.w), scales(product.a), product.d_scale, product.amax]
}

/// A column-major matrix as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    pub dtype: DType,
    pub size: [usize; 2],
    pub leading: usize,
    pub batch_stride: usize,
    /// Of each matrix's address, in bytes.
    pub alignment: usize,
}

impl Matrix {
    /// Our `[rows, columns]` as its transpose, if each row is dense and clear of the next.
    pub fn of(operand: Operand, [batch, rows, columns]: [usize; 3]) -> Option<Self> {
        let ([matrix, row, column], dtype) = (operand.storage.strides, operand.dtype());
        let leading = if rows == 1 { columns } else { row };
        let batch_stride = if batch == 1 { 0 } else { matrix };
        let is_aligned = operand.storage.aligned && (batch_stride * dtype.size()).is_multiple_of(ALIGNMENT);
        ((columns == 1 || column == 1) && (columns..=i32::MAX as usize).contains(&leading)).then_some(Self {
            dtype,
            size: [columns, rows],
            leading,
            batch_stride,
            alignment: if is_aligned { ALIGNMENT } else { dtype.size() },
        })
    }

    /// A factor, and whether it is dense along `k`. FP8 must be.
    pub fn of_factor(operand: Operand, [batch, rows, k]: [usize; 3]) -> Option<(Self, bool)> {
        let by_term = || Self::of(operand.transposed(), [batch, k, rows]).filter(|_| !operand.dtype().is_fp8());
        Self::of(operand, [batch, rows, k]).map(|matrix| (matrix, true)).or_else(|| Some((by_term()?, false)))
    }

    /// Whether each of its columns starts and ends at an address that tensor cores can load from.
    pub fn is_aligned(&self) -> bool {
        self.alignment == ALIGNMENT && ((self.leading | self.size[0]) * self.dtype.size()).is_multiple_of(ALIGNMENT)
    }

    /// Whether a column may start or end within a pair of elements.
    pub fn is_odd(&self) -> bool {
        self.alignment < ALIGNMENT || (self.leading | self.size[0]) % 2 == 1
    }
}

/// All that cuBLASLt's descriptors hold, but for addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameters {
    /// Matrices in each call.
    pub batch: usize,
    /// Its A, B, C and D.
    pub matrices: [Matrix; 4],
    pub transposed: [bool; 2],
    pub compute: Compute,
    pub fast_accumulation: bool,
    /// `cublasLtEpilogue_t`.
    pub epilogue: u32,
    /// Its type and batch stride.
    pub bias: Option<(DType, usize)>,
    pub scale_modes: [ScaleMode; 2],
    pub has_pointer: [bool; POINTERS.len()],
}

impl Parameters {
    /// `None` if a matrix lies in a way that the library cannot describe.
    pub fn of(product: &Product, precision: Precision) -> Option<Self> {
        let ([batch, m, n], input) = (product.shape, product.a.elements.dtype());
        // The library has no stride from one matrix's scales to the next.
        let batch = if product.has_blocks() { 1 } else { batch };
        let (w, w_along_k) = Matrix::of_factor(product.w.elements, [batch, n, product.k])?;
        let (a, a_along_k) = Matrix::of_factor(product.a.elements, [batch, m, product.k])?;
        let d = Matrix::of(product.d, [batch, m, n])?;
        let c = product.c.map_or(Some(Matrix { dtype: c_type(product), ..d }), |c| Matrix::of(c, [batch, m, n]))?;
        let reduced = precision == Precision::Reduced;
        let activation = match product.activation {
            Activation::Identity => 0,
            Activation::Relu => 2,
            Activation::GeluTanh => 32,
        };
        Some(Self {
            batch,
            matrices: [w, a, c, d],
            transposed: [w_along_k, !a_along_k],
            compute: match input {
                DType::F64 => Compute::F64,
                DType::F32 if reduced => Compute::Tf32,
                _ => Compute::F32,
            },
            fast_accumulation: reduced && input.is_fp8() && !product.has_blocks(),
            epilogue: (activation | product.bias.map_or(0, |_| 4)).max(1),
            bias: product.bias.map(|bias| (bias.dtype(), if batch == 1 { 0 } else { bias.storage.strides[0] })),
            scale_modes: [product.w, product.a].map(|factor| match factor.scaling() {
                None | Some(Scaling::Tensor) => ScaleMode::Scalar,
                Some(Scaling::Row) => ScaleMode::OuterVector,
                Some(Scaling::Blocks1x128) => ScaleMode::Vector128,
                Some(Scaling::Blocks128x128) => ScaleMode::Block128x128,
            }),
            has_pointer: pointers(product).map(|operand| operand.is_some()),
        })
    }

    pub fn precision(&self) -> Precision {
        if self.fast_accumulation || self.compute == Compute::Tf32 { Precision::Reduced } else { Precision::Full }
    }
}

/// The library wants a type for C even when there is none, and never FP8.
fn c_type(product: &Product) -> DType {
    match product.c {
        Some(c) => c.dtype(),
        None if product.d.dtype().is_fp8() => product.bias.map_or(DType::Bf16, Operand::dtype),
        None => product.d.dtype(),
    }
}

/// Whether the library's manual lets one call go from the factors to D, once all are laid out for it.
pub fn can_fuse(product: &Product) -> bool {
    use DType::{Bf16, F8E5M2, F16, F32};
    let (inputs, c, d) =
        ([product.a, product.w].map(|factor| factor.elements.dtype()), c_type(product), product.d.dtype());
    let scalings = [product.a.scaling(), product.w.scaling()];
    let types_fit = if d.is_fp8() {
        let has_scalars = scalings.iter().flatten().all(|&scaling| scaling == Scaling::Tensor);
        inputs[0].is_fp8() && matches!(c, F16 | Bf16) && has_scalars && (d != F8E5M2 || inputs.contains(&F8E5M2))
    } else {
        c == d && (inputs[0].is_fp8() || d == inputs[0] || d == F32)
    };
    let bias_type = if inputs[0].is_fp8() && c != F16 { Bf16 } else { c };
    let has_row_scales = scalings.contains(&Some(Scaling::Row)) && !product.has_blocks();
    types_fit
        && product.bias.is_none_or(|bias| bias.dtype() == bias_type && bias.storage.strides[1] == 0)
        && (!has_row_scales || (product.shape[0] == 1 && !scalings.contains(&None)))
        && product.amax.is_none_or(|amax| d.is_fp8() && amax.storage.aligned)
        // Its GELU is not promised to be as exact as f32.
        && (product.activation != Activation::GeluTanh || d.size() < F32.size())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matmul::{Problem, Storage};
    use DType::{Bf16, F8E4M3, F8E5M2, F16, F32};

    fn parameters(problem: Problem, precision: Precision) -> Option<Parameters> {
        Parameters::of(&Product::of(&problem.checked().unwrap()), precision)
    }

    fn geometry(problem: Problem) -> ([([usize; 2], usize); 4], [bool; 2]) {
        let found = parameters(problem, Precision::Full).unwrap();
        (found.matrices.map(|matrix| (matrix.size, matrix.leading)), found.transposed)
    }

    #[test]
    fn each_order_of_the_operands_has_its_own_transposes() {
        let mut problem = Problem::linear(F16, 2, 3, 5);
        assert_eq!(geometry(problem), ([([5, 3], 5), ([5, 2], 5), ([3, 2], 3), ([3, 2], 3)], [true, false]));
        (problem.a.strides, problem.b.strides, problem.d.strides) = ([0, 1, 8], [0, 7, 1], [0, 4, 1]);
        assert_eq!(geometry(problem), ([([3, 5], 7), ([2, 5], 8), ([3, 2], 4), ([3, 2], 4)], [false, true]));
        problem.d.strides = [0, 1, 6];
        assert_eq!(geometry(problem), ([([2, 5], 8), ([3, 5], 7), ([2, 3], 6), ([2, 3], 6)], [false, true]));
        problem.a.strides = [0, 10, 2];
        assert_eq!(parameters(problem, Precision::Full), None);
    }

    #[test]
    fn a_batch_that_shares_its_weight_is_one_product() {
        let mut problem = Problem { batch: 4, ..Problem::linear(F16, 2, 3, 5) };
        (problem.a.strides[0], problem.d.strides[0]) = (10, 6);
        assert_eq!(geometry(problem).0[3], ([3, 8], 3));
        (problem.bias, problem.a.aligned) = (Some(Storage::new(F16, [3, 0, 1])), false);
        let found = parameters(problem, Precision::Full).unwrap();
        assert_eq!(found.matrices.map(|it| (it.batch_stride, it.alignment)), [(0, 16), (10, 2), (6, 2), (6, 2)]);
        assert_eq!((found.batch, found.bias, found.epilogue), (4, Some((F16, 3)), 4));
    }

    #[test]
    fn precision_is_reduced_only_on_request() {
        let settings = |dtype, precision| {
            let found = parameters(Problem::linear(dtype, 16, 16, 16), precision).unwrap();
            (found.compute, found.fast_accumulation)
        };
        let dtypes = [F32, Bf16, F8E4M3];
        assert_eq!(dtypes.map(|dtype| settings(dtype, Precision::Full)), [(Compute::F32, false); 3]);
        let reduced = [(Compute::Tf32, false), (Compute::F32, false), (Compute::F32, true)];
        assert_eq!(dtypes.map(|dtype| settings(dtype, Precision::Reduced)), reduced);
    }

    #[test]
    fn scales_swap_with_their_factors() {
        let mut problem = Problem::linear(F8E4M3, 128, 128, 128);
        (problem.a.dtype, problem.d.dtype) = (F8E5M2, Bf16);
        problem.a_scale = Some((Scaling::Blocks1x128, Storage::new(F32, [0, 1, 0])));
        problem.b_scale = Some((Scaling::Blocks128x128, Storage::new(F32, [0; 3])));
        let found = parameters(problem, Precision::Full).unwrap();
        assert_eq!(found.scale_modes, [ScaleMode::Block128x128, ScaleMode::Vector128]);
        assert_eq!(found.matrices.map(|matrix| matrix.dtype), [F8E4M3, F8E5M2, Bf16, Bf16]);
    }
}

//! Which routes a product may take, and in what order to try them.

use super::parameters::{Compute, Matrix, Parameters, can_fuse};
use super::route::{Route, Step, Tactic};
use crate::cuda::{FP8_ARCHITECTURE, Gpu};
use crate::matmul::problem::{Activation, BLOCK, Scaling};
use crate::matmul::product::{Operand, Product};
use crate::{DType, Error, Precision, Preference, Result};

/// What is staged for each column is staged in parts of this many bytes, or this many columns if that is more.
const STAGED_BYTES: usize = 64 << 20;
const LEAST_WIDTH: usize = 2048;
/// The most parts. It keeps plans small.
const MAX_PARTS: usize = 4096;

/// Refuses what no route can do.
pub fn check_support(product: &Product, gpu: &Gpu) -> Result {
    let inputs = [product.a, product.w].map(|factor| factor.elements.dtype());
    let refuse = |rule: &str| Err(Error::Unsupported(rule.into()));
    if inputs[0].is_fp8() || product.d.dtype().is_fp8() {
        gpu.require("FP8", FP8_ARCHITECTURE)?;
    }
    if inputs[0] == DType::Bf16 {
        gpu.require("a product of bf16", 80)?;
    }
    if inputs == [DType::F8E5M2; 2] {
        return refuse("cuBLASLt cannot multiply E5M2 by E5M2: one factor must be E4M3");
    }
    if product.has_blocks() && gpu.architecture != 90 {
        return refuse(&format!("blocks of scales need sm_90, and {gpu:?} is sm_{}", gpu.architecture));
    }
    if [product.a.scaling(), product.w.scaling()] == [Some(Scaling::Blocks128x128); 2] {
        return refuse("cuBLASLt takes 128 x 128 blocks of scales on one factor only");
    }
    Ok(())
}

/// Those within the workspace limit come first, the fastest leading. The rest follow, the smallest leading.
pub fn routes(product: &Product, preference: Preference) -> Result<Vec<Route>> {
    if product.k == 0 || product.shape.contains(&0) {
        return Ok(vec![Route::without_sums(product)]);
    }
    let (room, mut routes) = (preference.workspace_room().saturating_sub(super::SLACK), Vec::new());
    for fuses in [true, false].into_iter().filter(|&fuses| !fuses || can_fuse(product)) {
        for aligns in [true, false].into_iter().filter(|&aligns| aligns || !must_align(product, fuses)) {
            for route in partings(product, Tactic { aligns, fuses, width: None }, room)? {
                if !routes.contains(&route) {
                    routes.push(route);
                }
            }
        }
    }
    routes.sort_by_cached_key(|route| match route.staged_bytes {
        bytes if bytes > room => (bytes, 0),
        _ => (0, route.steps.iter().map(|step| nanoseconds(step, preference.precision)).sum::<f64>() as u64),
    });
    Ok(routes)
}

/// The library's unaligned kernels take no FP8, and round a sum to D's type before the bias and GELU.
fn must_align(product: &Product, fuses: bool) -> bool {
    let has_epilogue = product.bias.is_some() || product.activation == Activation::GeluTanh;
    product.a.elements.dtype().is_fp8() || (fuses && has_epilogue && product.d.dtype() != product.math())
}

/// The routes of one tactic that differ in how they part the columns.
fn partings(product: &Product, tactic: Tactic, room: usize) -> Result<Vec<Route>> {
    let (n, whole) = (product.shape[2], Route::new(product, tactic)?);
    let is_modest = n <= LEAST_WIDTH || whole.staged_bytes - whole.shared_bytes <= STAGED_BYTES;
    // The library's amax is of one call alone.
    if n <= BLOCK || whole.staged_bytes == whole.shared_bytes || (tactic.fuses && product.amax.is_some()) {
        return Ok(is_modest.then_some(whole).into_iter().collect());
    }
    let parted = |columns: usize| {
        let width = (columns.min(n + BLOCK) / BLOCK).max(n.div_ceil(MAX_PARTS * BLOCK)) * BLOCK;
        Route::new(product, Tactic { width: Some(width), ..tactic })
    };
    // With its odd end set apart, the rest may need less for each column.
    let widest = parted(n + BLOCK)?;
    let column_bytes = (widest.staged_bytes - widest.shared_bytes).div_ceil(n / BLOCK * BLOCK).max(1);
    let usual = (STAGED_BYTES / column_bytes).max(LEAST_WIDTH);
    let mut routes = vec![parted(usual.min(room.saturating_sub(widest.shared_bytes) / column_bytes))?];
    if routes[0].staged_bytes > room {
        routes.push(parted(BLOCK)?);
    }
    routes.extend(is_modest.then_some(whole));
    Ok(routes)
}

/// A rough time on an H100. Only the order of the routes depends on it.
fn nanoseconds(step: &Step, precision: Precision) -> f64 {
    const LAUNCH: f64 = 3e3;
    const BYTES_PER_NANOSECOND: f64 = 3e3;
    /// For each term of a sum, however small D is, in a kernel that the library likes for odd 16-bit matrices.
    const ODD_TERM: f64 = 170.0;
    let count = |shape: [usize; 3]| shape.iter().map(|&size| size as f64).product::<f64>();
    let moving = |operand: Operand, shape| count(shape) * operand.dtype().size() as f64 / BYTES_PER_NANOSECOND;
    LAUNCH
        + match *step {
            Step::ClearAmax(_) => 0.0,
            Step::Copy(copy) => 2.0 * moving(copy.to, copy.padded),
            Step::Finish(part, sums) => {
                [sums, Some(part.d)].into_iter().flatten().map(|it| moving(it, part.shape)).sum()
            }
            Step::Multiply(call) => {
                let ([batch, m, n], input) = (call.shape, call.a.elements.dtype());
                let parameters = Parameters::of(&call, precision).expect("a route's calls can be described");
                let is_aligned = parameters.matrices.iter().all(Matrix::is_aligned);
                let on_tensor_cores = input.size() < 4 || parameters.compute == Compute::Tf32;
                let (terms_per_nanosecond, slowdown) = match (on_tensor_cores, is_aligned) {
                    (true, true) => (3e5, 1.0),
                    (true, false) => (5e4, 3.0),
                    (false, _) => (2.5e4, 1.0),
                };
                let is_odd = input.size() == 2 && parameters.matrices.iter().any(Matrix::is_odd);
                let one_tile = if is_odd { call.k as f64 * ODD_TERM } else { 0.0 };
                let bytes = moving(call.a.elements, [batch, m + n, call.k]) + moving(call.d, call.shape);
                (count(call.shape) * call.k as f64 / terms_per_nanosecond).max(bytes * slowdown).max(one_tile)
            }
        }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matmul::{Problem, Storage};

    /// A letter for each step, with the columns of each call.
    fn outline(problem: Problem, preference: Preference) -> (String, usize) {
        let route = routes(&Product::of(&problem.checked().unwrap()), preference).unwrap().remove(0);
        let name = |step: &Step| match step {
            Step::ClearAmax(_) => "z".into(),
            Step::Copy(_) => "c".into(),
            Step::Multiply(call) => call.shape[2].to_string(),
            Step::Finish(..) => "f".into(),
        };
        (route.steps.iter().map(name).collect::<Vec<_>>().join(" "), route.staged_bytes)
    }

    #[test]
    fn aligned_and_small_products_are_one_call() {
        for (dtype, m, n, k) in [(DType::Bf16, 8192, 8192, 8192), (DType::F8E4M3, 1, 4096, 64), (DType::F16, 7, 9, 11)]
        {
            assert_eq!(outline(Problem::linear(dtype, m, n, k), Preference::default()), (n.to_string(), 0));
        }
    }

    #[test]
    fn an_odd_width_is_staged_in_parts_and_only_its_tail_is_padded() {
        let mut problem = Problem::linear(DType::Bf16, 4096, 50257, 768);
        let parts = "8192 c ".repeat(6) + "1024 c c 88 c";
        assert_eq!(outline(problem, Preference::default()), (parts, STAGED_BYTES));
        assert_eq!(outline(problem, Preference::default().with_workspace_limit(0)), ("50257".into(), 0));
        assert!(outline(problem, Preference::default().with_workspace_limit(16 << 20)).1 > 0);
        problem.d.strides[1] = 50264;
        assert_eq!(outline(problem, Preference::default()).0, "50176 c 88 c");
    }

    #[test]
    fn an_odd_size_is_staged_for_long_sums_on_tensor_cores_only() {
        let outline = |dtype, [m, n, k]: [usize; 3]| outline(Problem::linear(dtype, m, n, k), Preference::default()).0;
        assert_eq!(outline(DType::F16, [328, 69, 2744]), "c 72 c");
        assert_eq!(outline(DType::F32, [1016, 80549, 828]), "80549");
    }

    #[test]
    fn a_staged_weight_is_parted_too() {
        let mut problem = Problem::linear(DType::F8E4M3, 1, 128_256, 8192);
        problem.b.strides = [0, 128_256, 1];
        assert_eq!(outline(problem, Preference::default()).1, STAGED_BYTES);
        assert_eq!(outline(problem, Preference::default().with_workspace_limit(0)).1, BLOCK * 8192);
        problem.amax = Some(Storage::new(DType::F32, [0; 3]));
        assert!(outline(problem, Preference::default()).1 <= STAGED_BYTES);
    }

    #[test]
    fn gelu_of_f32_is_finished_in_place() {
        let problem = Problem { activation: Activation::GeluTanh, ..Problem::linear(DType::F32, 512, 512, 512) };
        assert_eq!(outline(problem, Preference::default()), ("512 f".into(), 0));
    }
}

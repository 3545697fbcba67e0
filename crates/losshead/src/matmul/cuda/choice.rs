//! Which routes a product may take, and in what order to try them.

use super::parameters::{Compute, Matrix, Parameters, can_fuse};
use super::route::{Route, Step, Tactic};
use crate::cuda::{FP8_ARCHITECTURE, Gpu};
use crate::matmul::problem::{ALIGNMENT, BLOCK, Scaling};
use crate::matmul::product::{Operand, Product, Role};
use crate::{DType, Error, Precision, Preference, Result};

/// A staged D is made in parts of this many bytes, or of this many columns if that is more.
const STAGED_BYTES: usize = 64 << 20;
const LEAST_WIDTH: usize = 2048;
/// The most calls of the library in one run.
const MAX_CALLS: usize = 1 << 16;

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
    if product.has_blocks() && product.shape[0] > MAX_CALLS {
        return refuse(&format!("with blocks of scales, a batch may have at most {MAX_CALLS} matrices"));
    }
    Ok(())
}

/// Those within the workspace limit come first, the fastest leading. The rest follow, the smallest leading.
pub fn routes(product: &Product, preference: Preference) -> Result<Vec<Route>> {
    let ([batch, m, n], room) = (product.shape, preference.workspace_room());
    if product.k == 0 || product.shape.contains(&0) {
        return Ok(vec![Route::without_sums(product)]);
    }
    let mut routes = Vec::new();
    for fuses in [true, false].into_iter().filter(|&fuses| !fuses || can_fuse(product)) {
        let column_bytes = batch * m * if fuses { product.d.dtype() } else { product.math() }.size();
        let fitting = |bytes: usize, least: usize| (bytes / column_bytes).max(least).min(n).next_multiple_of(BLOCK);
        let calls = |width: usize| n.div_ceil(width) * if product.has_blocks() { batch } else { 1 };
        let usual = fitting(
            std::env::var("LH_STAGED").map_or(STAGED_BYTES, |it| it.parse::<usize>().unwrap() << 20),
            LEAST_WIDTH,
        );
        let mut widths = vec![None];
        // The library's amax is of one call alone.
        if n > BLOCK && !(fuses && product.amax.is_some()) {
            let parted = [n.next_multiple_of(BLOCK), usual, fitting(room / 4, BLOCK)];
            widths.extend(parted.into_iter().filter(|&width| calls(width) <= MAX_CALLS).map(Some));
        }
        let must_part = widths.contains(&Some(usual));
        for aligns in [true, false].into_iter().filter(|&aligns| aligns || !product.a.elements.dtype().is_fp8()) {
            for &width in &widths {
                let route = Route::new(product, Tactic { aligns, fuses, width })?;
                let is_too_wide = must_part && widest_staged(&route) > usual;
                if !is_too_wide && !routes.contains(&route) {
                    routes.push(route);
                }
            }
        }
    }
    routes.sort_by_cached_key(|route| match route.staged_bytes {
        bytes if bytes > 0 && bytes + super::SLACK > room => (bytes, 0),
        _ => (0, route.steps.iter().map(|step| nanoseconds(step, preference.precision)).sum::<f64>() as u64),
    });
    Ok(routes)
}

fn widest_staged(route: &Route) -> usize {
    let width = |step: &Step| match step {
        Step::Multiply(call) if call.d.role == Role::Workspace => call.shape[2],
        _ => 0,
    };
    route.steps.iter().map(width).max().unwrap_or(0)
}

/// A rough time on an H100. Only the order of the routes depends on it.
fn nanoseconds(step: &Step, precision: Precision) -> f64 {
    const LAUNCH: f64 = 3e3;
    const BYTES_PER_NANOSECOND: f64 = 3e3;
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
                let is_whole = |matrix: &Matrix| (matrix.size[0] * matrix.dtype.size()).is_multiple_of(ALIGNMENT);
                let is_aligned = parameters.matrices.iter().all(|matrix| matrix.is_aligned() && is_whole(matrix));
                let on_tensor_cores = input.size() < 4 || parameters.compute == Compute::Tf32;
                let (terms_per_nanosecond, slowdown) = match (on_tensor_cores, is_aligned) {
                    (true, true) => (3e5, 1.0),
                    (true, false) => (5e4, 3.0),
                    (false, true) => (2.5e4, 1.0),
                    (false, false) => (2.2e4, 1.2),
                };
                let bytes = moving(call.a.elements, [batch, m + n, call.k]) + moving(call.d, call.shape);
                (count(call.shape) * call.k as f64 / terms_per_nanosecond).max(bytes * slowdown)
            }
        }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matmul::{Activation, Problem};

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
    fn gelu_of_f32_is_finished_in_place() {
        let problem = Problem { activation: Activation::GeluTanh, ..Problem::linear(DType::F32, 512, 512, 512) };
        assert_eq!(outline(problem, Preference::default()), ("512 f".into(), 0));
    }
}

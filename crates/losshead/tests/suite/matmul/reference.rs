//! The product by its definition, in f64, and the error that each kind of arithmetic may have.

use super::case::block;
use super::{Case, Loaded, Rig, greatest_finite, rounding_error};
use losshead::matmul::{Activation, Plan};
use losshead::{DType, Device, Precision};

/// A large D is checked at about this many places, spread evenly.
const CHECKED_TERMS: usize = 30_000_000;

/// The error of a sum of `k` terms, as a share of the sum of their magnitudes.
fn summing_error(plan: &Plan) -> f64 {
    let (problem, on_gpu) = (plan.problem(), plan.device() != Device::Cpu);
    let ordinary = |epsilon: f64| epsilon * (8.0 + (problem.k as f64).sqrt());
    match (problem.a.dtype.size(), plan.precision_guarantee().precision) {
        (1, Precision::Reduced) => 2f64.powi(-7),
        // Tensor cores keep about 14 bits while they add up a run of FP8 terms.
        (1, _) if on_gpu => 2f64.powi(-10),
        (_, Precision::Reduced) => 2f64.powi(-9),
        (8, _) => ordinary(f64::EPSILON),
        _ => ordinary(f32::EPSILON.into()),
    }
}

/// An element before D's scale, and how far off it may be.
fn element(it: &Loaded, plan: &Plan, at @ [matrix, row, column]: [usize; 3]) -> (f64, f64) {
    let case = &it.case;
    let scale = |side: usize, row: usize, term: usize| {
        let (Some(scales), Some((scaling, _))) = (&it.scales[side], case.scales[side]) else { return 1.0 };
        let [row, term] = [row / block(scaling)[0], term / block(scaling)[1]];
        scales.matrix.at(if side == 0 { [matrix, row, term] } else { [matrix, term, row] })
    };
    let product = |term| {
        let (a, b) = (it.a.matrix.at([matrix, row, term]), it.b.matrix.at([matrix, term, column]));
        case.alpha * a * scale(0, row, term) * b * scale(1, column, term)
    };
    let c = if case.in_place { Some(&it.d) } else { it.c.as_ref() }.filter(|_| case.beta != 0.0);
    let addends =
        [c.map(|c| case.beta * c.matrix.at(at)), it.bias.as_ref().map(|it| it.matrix.at([matrix, 0, column]))];
    let terms = (0..case.sizes[3]).map(product).chain(addends.into_iter().flatten());
    let (x, magnitude) =
        terms.fold((0.0, 0.0), |(sum, magnitude): (f64, f64), term| (sum + term, magnitude + term.abs()));
    let error = summing_error(plan) * magnitude;
    match case.activation {
        Activation::Identity => (x, error),
        Activation::Relu => (x.max(0.0), error),
        _ => {
            let tanh = ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh();
            // For narrow outputs cuBLASLt may use the GPU's approximate tanh. GELU's slope is under 1.13.
            let is_rough = plan.device() != Device::Cpu && case.d.dtype.size() <= 2;
            (x * (1.0 + tanh) / 2.0, 1.13 * error + if is_rough { x.abs() * 2f64.powi(-11) } else { 0.0 })
        }
    }
}

/// Compares D and the amax of a finished run with the reference.
pub fn compare(it: &Loaded, plan: &Plan) -> Result<(), String> {
    let (case, [_, m, n, k], found) = (&it.case, it.case.sizes, it.d.written());
    let ((relative, absolute), limit) = (rounding_error(case.d.dtype), greatest_finite(case.d.dtype));
    let step = if case.amax { 1 } else { (found.len() * k / CHECKED_TERMS) | 1 };
    let (d_scale, mut amax) = (case.d_scale.unwrap_or(1.0), [0.0f64; 2]);
    if found.iter().any(|value| !value.is_finite()) {
        return Err("D is not finite".into());
    }
    for index in (0..found.len()).rev().step_by(step) {
        let at = [index / n / m, index / n % m, index % n];
        let (value, error) = element(it, plan, at);
        amax = [amax[0].max(value.abs() - error), amax[1].max(value.abs() + error)];
        let (expected, error) = ((value * d_scale).clamp(-limit, limit), error * d_scale);
        let is_close = (found[index] - expected).abs() <= error + (relative * (expected.abs() + error)).max(absolute);
        if !is_close {
            return Err(format!("{at:?} is {}, expected {expected} within {error:e}", found[index]));
        }
    }
    // The amax is an f32 even for f64.
    let slack = if case.d.dtype == DType::F64 { f32::EPSILON.into() } else { 0.0 };
    match it.amax() {
        Some(found) if !(amax[0] * (1.0 - slack)..=amax[1] * (1.0 + slack)).contains(&found) => {
            Err(format!("amax is {found}, expected {amax:?}"))
        }
        _ => Ok(()),
    }
}

fn check(rig: &Rig, case: &Case) -> Result<Plan, String> {
    let mut loaded = case.load(rig);
    let plan = loaded.plan(rig).map_err(|error| error.to_string())?;
    let outcome = loaded.run(&plan, rig).map_err(|error| error.to_string()).and_then(|()| compare(&loaded, &plan));
    outcome.map_err(|fault| format!("{}: {fault}", plan.sku())).map(|()| plan)
}

#[track_caller]
pub fn assert_matches(rig: &Rig, case: &Case) -> Plan {
    check(rig, case).unwrap_or_else(|fault| panic!("{fault}\n{case:?}"))
}

/// Reports every case that fails.
#[track_caller]
pub fn assert_all_match(rig: &Rig, cases: impl IntoIterator<Item = Case>) {
    let fault = |case: Case| Some(format!("{}\n  {case:?}", check(rig, &case).err()?));
    let faults: Vec<_> = cases.into_iter().filter_map(fault).collect();
    assert!(faults.is_empty(), "{} failed:\n{}", faults.len(), faults.join("\n"));
}

//! Products whose results are plain arithmetic.

use super::{Case, Order, Rig, Term};
use losshead::DType::{Bf16, F8E4M3, F16, F32, F64};
use losshead::matmul::{Activation, Scaling};

#[track_caller]
fn assert_all(found: &[f64], expected: f64) {
    assert!(!found.is_empty() && found.iter().all(|&value| value == expected), "{:?}", &found[..found.len().min(8)]);
}

pub fn matmul_of_f32_is_not_tf32(rig: &Rig) {
    let exact = 1.0 + 2f64.powi(-12);
    let value = |name: &str, at: usize| if name == "a" { exact } else { f64::from(at / 256 == at % 256) };
    assert_all(&Case::linear(F32, [256; 3]).load_with(rig, value).result(rig), exact);
}

pub fn matmul_takes_each_operand_misaligned(rig: &Rig) {
    for operand in 0..4 {
        let mut case = Case::linear(F16, [64; 3]).with_bias();
        [&mut case.a, &mut case.b, &mut case.d, case.bias.as_mut().unwrap()][operand].order = Order::Offset;
        assert_all(&case.load_with(rig, |name, _| if name == "bias" { 0.5 } else { 1.0 }).result(rig), 64.5);
    }
}

pub fn matmul_applies_each_scale_once(rig: &Rig) {
    let value =
        |name: &str, _| [("a_scale", 2.0), ("b_scale", 3.0)].iter().find(|it| it.0 == name).map_or(1.0, |it| it.1);
    let case = Case::linear(F8E4M3, [32; 3]).with_scales([Scaling::Tensor; 2]);
    assert_all(&case.load_with(rig, value).result(rig), 192.0);
    for (d_scale, expected) in [(0.25, 48.0), (4.0, 448.0)] {
        let mut loaded =
            Case { d: Term::dense(F8E4M3), d_scale: Some(d_scale), amax: true, ..case }.load_with(rig, value);
        assert_all(&loaded.result(rig), expected);
        assert_eq!(loaded.amax(), Some(192.0));
    }
}

pub fn matmul_keeps_a_split_sum_in_f32(rig: &Rig) {
    let value = |name: &str, at: usize| if name == "b" && at >= 16 * 32768 { -8.0 } else { 8.0 };
    let mut loaded = Case::linear(F16, [16, 16, 65536]).load_with(rig, value);
    let plan = loaded.plan(rig).unwrap();
    let names = plan.algorithms().unwrap();
    assert_eq!(names.iter().any(|name| name.contains("split")), rig.cudarc.is_some(), "{names:?}");
    let pinned = names.into_iter().map(|name| plan.with_algorithm(&name).unwrap());
    for plan in pinned.chain([plan.clone()]) {
        loaded.run(&plan, rig).unwrap();
        assert_all(&loaded.d.written(), 0.0);
    }
}

/// The sum is 257, which bf16 would round to 256.
pub fn matmul_rounds_once(rig: &Rig) {
    let value = |name: &str, at: usize| {
        if name == "a" || name == "b" { f64::from(name == "b" || at % 272 < 257) } else { -256.0 }
    };
    for (m, n) in [(48, 128), (512, 256), (39, 37), (1, 128)] {
        let plain = Case::linear(Bf16, [m, n, 272]);
        let with_c = [Case { in_place: true, ..plain }, Case { c: Some(Term::dense(Bf16)), ..plain }];
        for case in with_c.into_iter().chain([plain.with_bias()]) {
            for (order, transposed) in [(Order::TimeMajor, false), (Order::Offset, false), (Order::Pitched, true)] {
                assert_all(
                    &Case { a: Term { order, transposed, ..case.a }, ..case }.load_with(rig, value).result(rig),
                    1.0,
                );
            }
        }
    }
}

pub fn matmul_with_no_terms_is_its_epilogue(rig: &Rig) {
    let case = Case { activation: Activation::Relu, amax: true, ..Case::linear(F32, [3, 2, 0]) }.with_bias();
    let mut loaded = case.load_with(rig, |_, at| [1.0, -2.0][at]);
    assert_eq!((loaded.result(rig), loaded.amax()), ([1.0, 0.0].repeat(3), Some(1.0)));
    let mut empty = Case { sizes: [1, 0, 2, 5], ..case }.load(rig);
    assert_eq!((empty.result(rig), empty.amax()), (vec![], Some(0.0)));
}

pub fn matmul_has_the_tanh_form_of_gelu(rig: &Rig) {
    // The form with erf gives -0.008194.
    for (dtype, tolerance) in [(F64, 1e-6), (F32, 1e-6), (F16, 1e-4)] {
        let case = Case { activation: Activation::GeluTanh, ..Case::linear(dtype, [16; 3]) }.with_bias();
        let found = case.load_with(rig, |name, _| if name == "bias" { -2.75 } else { 0.0 }).result(rig);
        assert!(found.iter().all(|value| (value + 0.007723).abs() < tolerance), "{dtype}: {}", found[0]);
    }
}

pub fn matmul_passes_a_nan_on(rig: &Rig) {
    let mut lost = Vec::new();
    for (input, output) in [(F32, F32), (F64, F64), (Bf16, Bf16), (F8E4M3, Bf16), (F8E4M3, F8E4M3)] {
        for activation in [Activation::Identity, Activation::Relu, Activation::GeluTanh] {
            for (amax, size) in [(false, 32), (false, 256), (true, 32)] {
                let case = Case { d: Term::dense(output), activation, amax, ..Case::linear(input, [size, size, 32]) };
                let mut loaded = case.load_with(rig, |name, at| if (name, at) == ("a", 32) { f64::NAN } else { 1.0 });
                let found = loaded.result(rig);
                let is_kept = found.iter().enumerate().all(|(at, value)| value.is_nan() == (at / size == 1));
                if !(is_kept && loaded.amax().is_none_or(f64::is_nan)) {
                    lost.push(format!(
                        "{input} {output} {activation:?} {size}: {}, amax {:?}",
                        found[size],
                        loaded.amax()
                    ));
                }
            }
        }
    }
    assert!(lost.is_empty(), "{lost:#?}");
}

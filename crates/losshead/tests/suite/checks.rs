//! Comparing results, for every operation.

use super::Rig;
use losshead::{DType, F8E4M3, F8E5M2, Result, bf16, f16};
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};

pub const FLOATS: [DType; 4] = [DType::F16, DType::Bf16, DType::F32, DType::F64];

/// The gradient is in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub struct Outputs {
    pub loss: Vec<f64>,
    pub gradient: Vec<f64>,
}

pub fn rounded(dtype: DType, x: f64) -> f64 {
    match dtype {
        DType::F8E4M3 => F8E4M3::from_f64(x).into(),
        DType::F8E5M2 => F8E5M2::from_f64(x).into(),
        DType::F16 => f16::from_f64(x).into(),
        DType::Bf16 => bf16::from_f64(x).into(),
        DType::F32 => (x as f32).into(),
        _ => x,
    }
}

/// What storing a result may add to its error: half a unit in the last place, and half the least subnormal.
pub fn rounding_error(dtype: DType) -> (f64, f64) {
    match dtype {
        DType::F8E4M3 => (2f64.powi(-4), 2f64.powi(-10)),
        DType::F8E5M2 => (2f64.powi(-3), 2f64.powi(-17)),
        DType::F16 => (2f64.powi(-11), 2f64.powi(-25)),
        DType::Bf16 => (2f64.powi(-8), 0.0),
        _ => (0.0, 0.0),
    }
}

/// Compares with figures that are given to six decimals, or seven digits.
#[track_caller]
pub fn assert_close(found: &[f64], expected: &[f64]) {
    let agree = |(a, b): (&f64, &f64)| a == b || (b.is_finite() && (a - b).abs() <= 1e-6 * b.abs().max(1.0));
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(agree), "{found:?}, expected {expected:?}");
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T>, start: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.starts_with(start), "{message}");
}

/// Calls `test` with as many seeds as `LOSSHEAD_TEST_SCALE` says, from 1 on. Threads share them, each with a stream.
pub fn for_seeds(rig: &Rig, test: impl Fn(&Rig, u64) + Sync) {
    let seeds = std::env::var("LOSSHEAD_TEST_SCALE").map_or(1, |it| it.parse().unwrap());
    let threads = std::thread::available_parallelism().unwrap().get();
    std::thread::scope(|scope| {
        for first in (1..=seeds).take(threads) {
            let test = &test;
            scope.spawn(move || {
                let own = Rig { preference: rig.preference, ..rig.sibling() };
                (first..=seeds).step_by(threads).for_each(|seed| test(&own, seed));
            });
        }
    });
}

/// Tests `count` generated cases for each seed.
pub fn for_cases<S: Strategy + Sync>(rig: &Rig, count: u32, cases: S, test: impl Fn(&Rig, S::Value) + Sync) {
    for_seeds(rig, |rig, seed| {
        let config = Config {
            cases: count,
            rng_seed: RngSeed::Fixed(seed),
            failure_persistence: None,
            max_shrink_iters: 40,
            ..Config::default()
        };
        let passes = |case| {
            test(rig, case);
            Ok(())
        };
        TestRunner::new(config).run(&cases, passes).unwrap();
    });
}

pub fn greatest_finite(dtype: DType) -> f64 {
    match dtype {
        DType::F8E4M3 => 448.0,
        DType::F8E5M2 => 57344.0,
        DType::F16 => f16::MAX.into(),
        DType::Bf16 => bf16::MAX.into(),
        DType::F32 => f32::MAX.into(),
        _ => f64::MAX,
    }
}

pub fn least_finite(dtype: DType) -> f64 {
    -greatest_finite(dtype)
}

//! Generated cases against the reference.

use super::{Case, FLOATS, Order, Rig, assert_matches, for_cases};
use losshead::{DType, Reduction};
use proptest::prelude::*;
use proptest::sample::select;

prop_compose! {
    pub fn cases()(
        seed: u64,
        shape in (1..4usize, prop_oneof![0..12usize, 12..40usize], prop_oneof![1..6usize, 6..300usize]),
        dtype in select(&FLOATS),
        features in prop_oneof![Just(0), 0..16usize],
        reduction in select(&[Reduction::None, Reduction::Sum, Reduction::Mean]),
        upstream in 0..3usize,
        orders in [select(&Order::ALL), select(&Order::ALL)],
    ) -> Case {
        let mut case = Case { dtype, orders, ..Case::random(seed, shape.into()).with_features(features) };
        case.options.reduction = reduction;
        let count = if upstream == 2 && reduction == Reduction::None { case.targets.len() } else { 1 };
        Case { upstream: (upstream > 0).then(|| [-2.5, 0.0, 0.125, 64.0, 1.0].into_iter().cycle().take(count).collect()), ..case }
    }
}

pub fn entropy_of_small_problems_matches_the_reference(rig: &Rig) {
    for_cases(rig, 150, cases(), |rig, case| drop(assert_matches(rig, &case)));
}

/// One for each size of team and number of rounds, with rows that start anywhere in a vector.
pub fn entropy_at_every_width_of_row_matches_the_reference(rig: &Rig) {
    for (turn, classes) in [33, 129, 1000, 4096, 4097, 8193, 16384, 25001, 50257, 131073].into_iter().enumerate() {
        for (dtype, features) in
            [(DType::Bf16, 0), (FLOATS[turn % 4], 4), (FLOATS[(turn + 1) % 4], [2, 8, 15][turn % 3])]
        {
            let order = [Order::TimeMajor, Order::Offset, Order::FramesLast][if features == 0 { 0 } else { turn % 3 }];
            let mut case =
                Case { dtype, orders: [order; 2], ..Case::random(0, [3, 1, classes]).with_features(features) };
            case.targets = vec![classes as i64 - 1, -100, 0];
            assert_matches(rig, &case);
        }
    }
}

pub fn entropy_of_many_rows_has_the_right_mean(rig: &Rig) {
    for (shape, features) in [([2, 4500, 3], 1), ([2, 300, 21], 15)] {
        let mut case = Case::random(0, shape).with_features(features);
        case.options.reduction = Reduction::Mean;
        assert_matches(rig, &case);
    }
}

pub fn entropy_applies_upstream_before_rounding(rig: &Rig) {
    let case = Case { dtype: DType::F16, upstream: Some(vec![32768.0]), ..Case::new(&[0.0, -20.0], &[0]) };
    assert!((assert_matches(rig, &case).gradient[1] / (32768.0 * (-20f64).exp()) - 1.0).abs() < 1e-3);
}

//! Generated heads against the references.

use super::{Case, FLOATS, Inner, Order, Rig, assert_matches, ctc, entropy, for_cases};
use losshead::{DType, Error, Reduction};
use proptest::prelude::*;
use proptest::sample::select;

/// The rig with the least workspace that the case can have, which a refusal names, and `extra` bytes more.
pub fn cramped(rig: &Rig, case: &Case, extra: usize) -> Rig {
    let limited = |limit| Rig { preference: rig.preference.with_workspace_limit(limit), ..rig.sibling() };
    let Err(Error::InvalidArgument { argument: "workspace_limit", expected, .. }) = case.run(&limited(0)) else {
        panic!("{case:?}")
    };
    limited(expected.split(' ').find_map(|word| word.parse::<usize>().ok()).unwrap() + extra)
}

prop_compose! {
    fn ctc_cases()(
        seed: u64,
        shape in (0..30usize, 0..6usize, prop_oneof![2..6usize, 6..200usize]),
        labels in 0..8usize,
        dtype in select(&FLOATS),
        reduction in select(&[Reduction::None, Reduction::Sum, Reduction::Mean]),
        (zero_infinity, on_host, is_full, upstream) in (any::<bool>(), any::<bool>(), prop::bool::weighted(0.2), 0..3usize),
    ) -> ctc::Case {
        let mut case = ctc::Case::random(seed, shape.into(), labels).with_dtype(dtype);
        (case.options.reduction, case.options.zero_infinity, case.storage.on_host) = (reduction, zero_infinity, [on_host; 3]);
        if is_full {
            case.input_lengths.fill(shape.0 as i64);
        }
        let count = if upstream == 2 && reduction == Reduction::None { shape.1 } else { 1 };
        ctc::Case { upstream: (upstream > 0).then(|| [-2.5, 0.0, 0.125, 64.0, 1.0][..count].into()), ..case }
    }
}

fn assert_heads_match(rig: &Rig, losses: impl Strategy<Value = Inner> + Sync) {
    let layers = (any::<u64>(), prop_oneof![0..12usize, Just(16)], any::<[bool; 3]>(), [prop::bool::weighted(0.8); 3]);
    let places = (
        [select(&Order::ALL), select(&Order::ALL)],
        prop_oneof![Just(None), Just(Some(0)), (0..40_000usize).prop_map(Some)],
    );
    for_cases(
        rig,
        80,
        (losses, layers, places),
        |rig, (inner, (seed, hidden, [has_bias, is_wide, is_captured], wants), (orders, extra))| {
            let case = Case { has_bias, wants, is_wide, orders, is_captured, ..Case::random(seed, inner, hidden) };
            let rig = extra.map_or_else(|| rig.sibling(), |extra| cramped(rig, &case, extra));
            assert!(assert_matches(&rig, &case).workspace_size <= rig.preference.workspace_limit.unwrap_or(usize::MAX));
        },
    );
}

pub fn head_of_cross_entropy_matches_the_reference(rig: &Rig) {
    assert_heads_match(rig, entropy::random::cases().prop_map(Inner::Entropy));
}

pub fn head_of_ctc_matches_the_reference(rig: &Rig) {
    assert_heads_match(rig, ctc_cases().prop_map(Inner::Ctc));
}

/// Long rows are overwritten in rounds, and long targets are swept by several cubes.
pub fn head_with_long_rows_or_targets_matches_the_reference(rig: &Rig) {
    let wide = entropy::Case { dtype: DType::Bf16, ..entropy::Case::random(0, [1, 5, 70001]) };
    for inner in [
        Inner::Entropy(wide.clone().with_features(10)),
        Inner::Entropy(wide),
        Inner::Ctc(ctc::Case::random(0, [330, 3, 400], 150)),
    ] {
        let case = Case::random(0, inner, 2);
        assert_matches(&cramped(rig, &case, 0), &case);
    }
}

/// On tensor cores its first classes are read in place, and its last from a padded copy.
pub fn head_with_a_large_odd_weight_matches_the_reference(rig: &Rig) {
    let tokens = entropy::Case { dtype: DType::F16, ..entropy::Case::random(0, [1, 3, 65613]) };
    let speech = ctc::Case::random(0, [3, 1, 65613], 2).with_dtype(DType::Bf16);
    for (inner, is_wide) in [(Inner::Entropy(tokens), false), (Inner::Ctc(speech), true)] {
        assert_matches(rig, &Case { is_wide, ..Case::random(0, inner, 64) });
    }
}

pub fn head_of_thousands_of_rows_matches_the_reference_and_repeats(rig: &Rig) {
    for (dtype, classes) in [(DType::Bf16, 1001), (DType::F16, 520), (DType::F32, 777)] {
        let (mut tokens, speech) = (
            entropy::Case { dtype, ..entropy::Case::random(0, [3, 1000, classes]) },
            ctc::Case::random(0, [200, 12, classes], 30),
        );
        tokens.options.reduction = Reduction::Mean;
        for inner in [Inner::Entropy(tokens), Inner::Ctc(speech.with_dtype(dtype))] {
            let case = Case::random(0, inner, 24);
            let rig = cramped(rig, &case, 3 << 20);
            assert!(assert_matches(&rig, &case) == case.run(&rig).unwrap());
        }
    }
}

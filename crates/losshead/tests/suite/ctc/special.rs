//! Empty sizes, masks, NaN and extreme values.

use super::{Case, Rig, assert_matches};
use super::{FLOATS, random::KINDS};
use losshead::ctc::InputKind;
use losshead::{DType, Reduction};

/// Few enough for a column each, and too many.
const CLASSES: [usize; 2] = [6, 150];

pub fn empty_dimensions_give_zeros(rig: &Rig) {
    for reduction in [Reduction::None, Reduction::Sum, Reduction::Mean] {
        for (concatenated, on_host) in [(false, false), (false, true), (true, false), (true, true)] {
            let no_frames_used = Case { input_lengths: vec![0, 0], ..Case::zeros(3, 4, &[&[], &[]]) };
            for mut case in [
                Case::zeros(5, 3, &[]),
                Case::zeros(0, 3, &[]),
                Case::zeros(0, 3, &[&[]]),
                no_frames_used,
                Case::zeros(4, 1, &[&[]]),
            ] {
                (case.options.reduction, case.storage.concatenated, case.storage.on_host) =
                    (reduction, concatenated, [on_host; 3]);
                let found = assert_matches(rig, &case);
                assert!(found.loss.iter().chain(&found.gradient).all(|&value| value == 0.0), "{case:?}");
            }
        }
    }
    assert_eq!(rig.run(&Case::zeros(0, 3, &[&[1]])).loss, [f64::INFINITY]);
}

/// Every type, kind, width and mask, with targets that leave out class 5.
fn for_masks(test: impl Fn(Case, f64)) {
    for (dtype, least) in FLOATS.map(|dtype| (dtype, super::least_finite(dtype))) {
        for (kind, classes) in KINDS.into_iter().flat_map(|kind| CLASSES.map(|classes| (kind, classes))) {
            let mut case = Case::random(7, [20, 2, classes], 0).with_dtype(dtype).with_kind(kind);
            case.targets = vec![vec![1, 2, 2, 3], vec![4, 3]];
            [f64::NEG_INFINITY, -1e15, least].into_iter().for_each(|mask| test(case.clone(), mask));
        }
    }
}

fn set(case: &mut Case, frames: impl Iterator<Item = usize>, class: usize, value: f64) {
    for frame in frames {
        let row = case.row(frame, 0);
        case.input[row][class] = value;
    }
}

pub fn masks_outside_the_target_change_nothing(rig: &Rig) {
    for_masks(|mut case, mask| {
        set(&mut case, 0..20, 5, mask);
        let found = assert_matches(rig, &case);
        assert!((0..20).all(|frame| found.gradient[case.row(frame, 0)][5] == 0.0), "{case:?}");
    });
}

pub fn masks_inside_the_target_give_no_nan(rig: &Rig) {
    for_masks(|mut case, mask| {
        // Some paths remain.
        set(&mut case, 0..9, 2, mask);
        set(&mut case, (0..20).step_by(3), 0, mask);
        let found = assert_matches(rig, &case);
        assert!((0..9).all(|frame| found.gradient[case.row(frame, 0)][2] == 0.0), "{case:?}");

        // None remains; then no class at all in one frame.
        set(&mut case, 0..20, 2, mask);
        for masked_classes in [0, case.shape[2]] {
            (0..masked_classes).for_each(|class| set(&mut case, 4..5, class, mask));
            let found = rig.run(&case);
            assert!(found.loss[0] > 6e4 && found.loss[1] < 200.0, "{:?}: {case:?}", found.loss);
            assert!(found.gradient.iter().all(|value| value.abs() <= 1.001), "{mask}: {case:?}");
            if mask == f64::NEG_INFINITY {
                case.assert_within_bounds(&found, &case.expected());
            }
        }
    });
}

pub fn nan_and_infinity_poison_one_sample(rig: &Rig) {
    for (kind, classes) in KINDS.into_iter().flat_map(|kind| CLASSES.map(|classes| (kind, classes))) {
        let mut clean = Case::random(3, [40, 2, classes], 0).with_kind(kind);
        (clean.targets, clean.input_lengths[0], clean.options.zero_infinity) = (vec![vec![1, 2, 3], vec![2]], 37, true);
        let expected = rig.run(&clean);
        // The blank, a label that no path can have reached yet, and a class outside the target.
        let places = [(36, 0), (0, 3), (17, 5)];
        for (frame, class) in places {
            for poison in [f64::NAN, f64::INFINITY] {
                let mut case = clean.clone();
                set(&mut case, frame..frame + 1, class, poison);
                let (found, mut alone) = (rig.run(&case), rig.load(&case).unwrap());
                let (loss, workspace) = (alone.loss.view_mut(0), alone.workspace.view_mut(0));
                alone.plan.forward(&alone.inputs.batch(), loss, workspace, &rig.stream).unwrap();
                assert!(alone.loss.values()[0].is_nan(), "{case:?}");
                assert!(
                    found.loss[0].is_nan() && found.loss[1] == expected.loss[1],
                    "{poison} at {frame}, {class}: {case:?}"
                );
                for frame in 0..40 {
                    let (own, other) = (&found.gradient[case.row(frame, 0)], case.row(frame, 1));
                    assert!(
                        own.iter().all(|&value| if frame < 37 { value.is_nan() } else { value == 0.0 }),
                        "{case:?}"
                    );
                    assert_eq!(found.gradient[other.clone()], expected.gradient[other]);
                }
            }
        }
    }
}

pub fn a_loss_from_logits_is_never_negative(rig: &Rig) {
    for (seed, classes) in (0..20).zip(CLASSES.into_iter().cycle()) {
        let mut case = Case::random(seed, [30, 1, classes], 0);
        case.targets = vec![vec![1, 2]];
        // Label 1 may end anywhere, so many paths share all the probability.
        for (frames, class) in [(0..20, 1), (1..29, 2), (29..30, 2)] {
            set(&mut case, frames, class, 30.0 + seed as f64 / 7.0);
        }
        set(&mut case, 2..20, 1, -5.0);
        let loss = assert_matches(rig, &case).loss[0];
        assert!(loss.is_sign_positive() && loss < 1e-5, "{loss}");
    }
}

pub fn a_common_offset_costs_no_precision(rig: &Rig) {
    for (offset, classes) in [(1e4, 6), (-1e4, 150), (1e30, 6)] {
        let mut case = Case::random(5, [50, 2, classes], 9);
        case.input.iter_mut().for_each(|x| *x += offset);
        assert_matches(rig, &case);
    }
    // Scores whose running sum leaves the range of a float's whole numbers, and comes back.
    for classes in CLASSES {
        let mut case = Case::random(5, [400, 1, classes], 9).with_kind(InputKind::Scores);
        case.input.iter_mut().enumerate().for_each(|(at, x)| *x += if at < 200 * classes { 1e5 } else { -1e5 });
        assert_matches(rig, &case);
    }
}

pub fn a_very_unlikely_target_keeps_its_gradient(rig: &Rig) {
    for share in [0.1, 0.5, 0.9, 0.999] {
        let mut case = Case::random(6, [50, 1, 8], 0);
        case.targets = vec![vec![1, 2, 3]];
        set(&mut case, 0..50, 2, -share * losshead::ctc::MAX_F32_LOSS);
        assert_matches(rig, &case);
    }
}

/// Unscaled, the entries that this checks are below f16's least number.
pub fn upstream_is_applied_before_rounding(rig: &Rig) {
    let mut case = Case::random(9, [60, 16, 3000], 40).with_dtype(DType::F16).scaled(3.0);
    (case.options.reduction, case.upstream) = (Reduction::Mean, Some(vec![65536.0]));
    let (found, expected) = (rig.run(&case), case.expected());
    // Outside the target an entry is a plain probability, so it is exact to its own size.
    let is_outside = |&at: &usize| at % 3000 != 0 && !case.targets[at / 3000 % 16].contains(&(at as i64 % 3000));
    let small = (0..case.input.len()).filter(|&at| (1e-4..1e-3).contains(&expected.gradient[at])).filter(is_outside);
    let errors: Vec<_> = small.map(|at| (found.gradient[at] / expected.gradient[at] - 1.0).abs()).collect();
    assert!(errors.len() > 1000 && errors.iter().all(|&error| error < 5e-4));
}

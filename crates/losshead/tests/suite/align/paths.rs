//! Generated and known cases.

use super::ctc::{Case, Storage};
use super::{FLOATS, Order, Rig, WILDCARD, assert_matches, assert_refused, for_cases, run};
use losshead::ctc::InputKind;
use proptest::prelude::*;
use proptest::sample::select;

prop_compose! {
    fn cases()(
        seed: u64,
        shape in (prop_oneof![0..8usize, 8..140usize], 0..4usize, prop_oneof![2..5usize, 5..500usize]),
        labels in prop_oneof![0..4usize, 0..70usize],
        (dtype, kind) in (select(&FLOATS), select(&[InputKind::Logits, InputKind::LogProbs, InputKind::Scores])),
        (input, concatenated, narrow_integers, on_host) in (select(&Order::ALL), any::<bool>(), any::<[bool; 3]>(), any::<[bool; 3]>()),
        [has_ties, has_wildcards, ends_on_blank] in any::<[bool; 3]>(),
    ) -> Case {
        let mut case = Case::random(seed, shape.into(), labels).with_dtype(dtype).with_kind(kind);
        case.input.iter_mut().filter(|_| has_ties).for_each(|x| *x = x.round());
        if ends_on_blank {
            case.options.blank = shape.2 - 1;
            case.targets.iter_mut().flatten().for_each(|label| *label -= 1);
        }
        case.targets.iter_mut().flatten().filter(|label| has_wildcards && **label % 3 == 0).for_each(|label| *label = WILDCARD);
        Case { storage: Storage { input, concatenated, narrow_integers, on_host, ..case.storage }, ..case }
    }
}

pub fn align_finds_the_references_path_even_among_ties(rig: &Rig) {
    for_cases(rig, 150, cases(), |rig, case| drop(assert_matches(rig, &case)));
}

/// A workspace limit makes a GPU keep few checkpoints, as it does for long input. Some targets barely fit.
pub fn align_is_the_same_with_few_checkpoints(rig: &Rig) {
    for (shape, labels) in [([900, 2, 9], 330), ([3400, 1, 9], 1700), ([420, 1, 500], 400), ([1000, 1, 5000], 3)] {
        let case = Case::random(0, shape, labels);
        let usual = assert_matches(rig, &case).workspace_size;
        let limited = Rig { preference: rig.preference.with_workspace_limit(usual - 1), ..rig.sibling() };
        if rig.cudarc.is_some() && labels > 3 {
            assert!(assert_matches(&limited, &case).workspace_size < usual);
        }
    }
}

pub fn align_of_thousands_of_frames_is_exact(rig: &Rig) {
    assert_matches(rig, &Case::random(0, [6000, 2, 32], 2500));
}

/// Each frame's class leads by 8, and the first frames are far less likely than the rest, so that f32 sums would fail.
fn planted(path: &[i64], classes: usize, target: Vec<i64>) -> Case {
    let mut case =
        Case { targets: vec![target], ..Case::zeros(path.len(), classes, &[&[]]) }.with_kind(InputKind::Scores);
    for (frame, (row, &class)) in case.input.chunks_mut(classes).zip(path).enumerate() {
        row.fill(if frame < 1000 { -1e6 } else { 0.0 });
        row[class as usize] += 8.0;
    }
    case
}

pub fn align_finds_an_hours_planted_path_among_thousands_of_labels(rig: &Rig) {
    let target: Vec<_> = (0..50_000).map(|at| 1 + at * at % 31).collect();
    let frames =
        target.iter().enumerate().flat_map(|(at, &label)| [label, label, 0, 0, 0].into_iter().take(3 + at % 2));
    let path: Vec<_> = frames.chain(std::iter::repeat(0)).take(180_000).collect();
    let found = run(rig, &planted(&path, 32, target), false).unwrap();
    assert!(found.path == path && found.workspace_size < 100 << 20);
}

pub fn align_lets_a_wildcard_absorb_what_is_not_transcribed(rig: &Rig) {
    let found = assert_matches(rig, &planted(&[0, 1, 1, 0, 3, 0, 4, 4, 0, 2, 0], 5, vec![1, WILDCARD, 2]));
    assert_eq!(found.path, [0, 1, 1, 0, WILDCARD, WILDCARD, WILDCARD, WILDCARD, 0, 2, 0]);
}

pub fn align_names_a_target_that_is_too_long_or_skips_it(rig: &Rig) {
    for on_host in [false, true] {
        let mut case = Case::zeros(3, 4, &[&[1], &[2, 2, 3], &[1, 2]]);
        case.storage.on_host = [on_host; 3];
        let checked = |case: &Case, skips| run(rig, case, skips).and_then(|_| rig.stream.check());
        assert_refused(checked(&case, false), "align: sample 1 has a target that needs 4 frames, but only 3 frames");
        assert_eq!(assert_matches(rig, &case).scores[3..6], [f64::NEG_INFINITY; 3]);
        case.targets[2][1] = -1;
        assert_refused(checked(&case, true), "align: sample 2 has label -1");
        if rig.cudarc.is_some() && !on_host {
            let found = run(rig, &case, true).unwrap();
            assert!(rig.stream.check().is_err() && found.scores[0].is_finite());
            assert!(found.path[6..] == [0; 3] && found.scores[6..].iter().all(|score| score.is_nan()));
        }
        case.input_lengths[0] = 4;
        assert_refused(checked(&case, true), "align: sample 0 has input length 4");
    }
}

pub fn align_shows_masks_and_poison_in_the_scores(rig: &Rig) {
    let mut case = Case::zeros(4, 3, &[&[1, 2]]).with_kind(InputKind::Scores);
    case.input.iter_mut().skip(2).step_by(3).for_each(|x| *x = f64::NEG_INFINITY);
    let found = run(rig, &case, false).unwrap();
    assert_eq!(found.path.chunk_by(i64::eq).map(|run| run[0]).filter(|&label| label != 0).collect::<Vec<_>>(), [1, 2]);
    assert_eq!(found.scores.iter().filter(|&&score| score == f64::NEG_INFINITY).count(), 1);
    for (poison, classes) in [(f64::NAN, 3), (f64::INFINITY, 3), (f64::NAN, 300), (f64::INFINITY, 300)] {
        let mut case = Case::zeros(4, classes, &[&[1], &[1]]).with_kind(InputKind::Scores);
        case.input[2 * classes + 1] = poison;
        let is_nan: Vec<_> = run(rig, &case, false).unwrap().scores.into_iter().map(f64::is_nan).collect();
        assert_eq!(is_nan, [false, true, false, false, false, false, false, false]);
    }
}

pub fn align_keeps_the_rest_of_a_path_that_must_cross_a_mask(rig: &Rig) {
    let path = [0, 0, 0, 1, 0, 0, 2, 0, 4, 4, 4, 0, 3, 0];
    let said = path.map(|class| if class == 4 { WILDCARD } else { class });
    for classes in [5, 300] {
        for mask in [-1e15, f32::MIN.into(), f64::NEG_INFINITY, f64::NAN, f64::INFINITY] {
            let whole = planted(&path, classes, vec![1, 2, WILDCARD, 3]);
            let mut case = whole.clone();
            case.input[..classes].fill(mask);
            case.input[9 * classes..][..classes].fill(mask);
            assert_eq!(run(rig, &case, false).unwrap().path, said, "frames of {mask}");
            let mut case = whole;
            case.input.iter_mut().skip(2).step_by(classes).for_each(|x| *x = -mask.abs());
            let found = run(rig, &case, false).unwrap().path;
            assert_eq!((&found[..4], &found[9..]), (&said[..4], &said[9..]), "a class of {mask}");
        }
    }
}

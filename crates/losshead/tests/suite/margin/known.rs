//! Inputs whose results can be worked out by hand, special values, and errors.

use super::{Buffer, Case, FLOATS, Rig, assert_matches, assert_refused, capture, least_finite};
use losshead::multilabel_margin::{self as margin, Batch, MAX_CLASSES, MAX_ROWS, Plan, Problem};
use losshead::{DType, Device, Operation, Reduction};

const SCORES: [f64; 4] = [0.5, 0.0, 0.25, 1.0];
/// Classes and labels for short rows, long ones, and on a GPU crowded ones and ones in parts.
const SIZES: [(usize, usize); 4] = [(9, 4), (700, 90), (40, 300), (66_000, 5)];

pub fn margin_ignores_entries_after_the_first_minus_one(rig: &Rig) {
    for target in [&[1, 3][..], &[1, 3, -1, -1], &[1, 3, -1, 0], &[1, 3, -1, 99, -7, 2]] {
        let found = assert_matches(rig, &Case::new(&SCORES, &[target]));
        assert_eq!((found.loss, found.gradient), (vec![0.875], vec![0.5, -0.5, 0.5, -0.5]));
    }
}

pub fn margin_takes_one_unbatched_row(rig: &Rig) {
    let gpu = rig.cudarc.as_ref();
    let input = Buffer::floats(gpu, DType::F32, &SCORES.map(|score| [score, f64::NAN]).concat());
    let targets = Buffer::integers(gpu, false, &[2, -1, -1, -1]);
    let batch = Batch { input: input.view(0).strided([4], [2]), targets: targets.view(0) };
    for reduction in [Reduction::None, Reduction::Mean] {
        let [mut loss, mut gradient] = [1, 4].map(|len| Buffer::floats(gpu, DType::F32, &vec![f64::NAN; len]));
        margin::loss_and_gradient(&batch, reduction, loss.view_mut(0).shaped([]), gradient.view_mut(0), &rig.stream)
            .unwrap();
        assert_eq!((loss.values(), gradient.values()), (vec![0.9375], vec![0.25, 0.25, -0.75, 0.25]));
    }
}

pub fn margin_of_an_empty_batch_is_zero(rig: &Rig) {
    for (reduction, loss) in [(Reduction::None, vec![]), (Reduction::Sum, vec![0.0]), (Reduction::Mean, vec![0.0])] {
        for width in [3, 5000] {
            assert_eq!(assert_matches(rig, &Case { reduction, width, ..Case::new(&[0.0; 3], &[]) }).loss, loss);
        }
    }
}

pub fn margin_counts_a_repeated_label_each_time(rig: &Rig) {
    let found = assert_matches(rig, &Case::new(&SCORES, &[&[2, 2], &[2; 1000], &[2]]));
    assert_eq!(found.loss, [2.0, 1000.0, 1.0].map(|times| times * 0.9375));
    assert_eq!(found.gradient[..4], [0.5, 0.5, -1.5, 0.5]);
}

pub fn margin_is_zero_with_no_labels_or_all_of_them(rig: &Rig) {
    for classes in [1, 4, 1500] {
        let mut case = Case::random(1, [2, classes], classes);
        case.targets[1].clear();
        let no_width = Case { width: 0, targets: vec![vec![]; 2], ..case.clone() };
        for found in [case, no_width].map(|case| assert_matches(rig, &case)) {
            assert!(found.loss == [0.0; 2] && found.gradient.iter().all(|&value| value == 0.0));
        }
    }
}

pub fn margin_has_no_gradient_at_the_hinge(rig: &Rig) {
    let found = assert_matches(rig, &Case::new(&[2.0, 1.0, 1f32.next_up().into(), 0.5], &[&[0]]));
    assert_eq!(found.gradient, [-0.25, 0.0, 0.25, 0.0]);
    // In f32, 1 - 0.1 rounds to 0.9; in f64 this pair has a term of 2e-8.
    let case = Case::new(&[0.1f32.into(), (-0.9f32).into()], &[&[0]]);
    assert_eq!(assert_matches(rig, &case).gradient, [0.0; 2]);
    assert_eq!(assert_matches(rig, &case.with_dtype(DType::F64)).gradient, [-0.5, 0.5]);
    // Whole numbers tie with each other and with the thresholds.
    for (classes, labels) in SIZES {
        let mut case = Case::random(2, [3, classes], labels);
        case.input.iter_mut().for_each(|x| *x = x.round());
        assert_matches(rig, &case);
    }
}

pub fn margin_masks_work(rig: &Rig) {
    for ((classes, labels), dtype) in SIZES.into_iter().flat_map(|size| FLOATS.map(|dtype| (size, dtype))) {
        let least = least_finite(dtype);
        for mask in [f64::NEG_INFINITY, -1e15, least] {
            let mut case = Case::random(3, [3, classes], labels).with_dtype(dtype);
            case.targets.iter_mut().flatten().for_each(|label| *label = (*label & !1) % (classes as i64 - 1));
            case.input.chunks_mut(classes).for_each(|row| row.iter_mut().skip(1).step_by(4).for_each(|x| *x = mask));
            assert!(assert_matches(rig, &case).loss.iter().all(|loss| loss.is_finite()));
            // A masked label is below every class that is not masked. Terms near the type's limit overflow.
            if mask != least || dtype == DType::F16 {
                case.targets[0][..2].iter().for_each(|&label| case.input[label as usize] = mask);
                assert!(assert_matches(rig, &case).loss[0] > 1e3);
            }
        }
    }
}

pub fn margin_poison_spoils_one_row(rig: &Rig) {
    for (classes, labels) in SIZES {
        let mut clean = Case::random(4, [3, classes], labels);
        clean.targets[0].retain(|&label| label != classes as i64 - 1);
        clean.targets[1].clear();
        let expected = clean.run(rig).unwrap();
        // A label, another class, and a row with no labels.
        for (row, class) in [(0, clean.targets[0][1] as usize), (0, classes - 1), (1, 0)] {
            for poison in [f64::NAN, f64::INFINITY] {
                let mut case = clean.clone();
                case.input[row * classes + class] = poison;
                let found = case.run(rig).unwrap();
                let is_right =
                    |at: usize, found: f64, expected: f64| if at == row { found.is_nan() } else { found == expected };
                assert!((0..3).all(|at| is_right(at, found.loss[at], expected.loss[at])), "{case:?}");
                assert!((0..3 * classes).all(|at| is_right(at / classes, found.gradient[at], expected.gradient[at])));
                assert!(Case { reduction: Reduction::Mean, ..case }.run(rig).unwrap().loss[0].is_nan());
            }
        }
    }
}

pub fn margin_names_the_first_bad_label(rig: &Rig) {
    for (classes, labels) in SIZES {
        for bad in [classes as i64, -2, -100, 1 << 32, i64::MIN] {
            let mut case = Case::random(5, [4, classes], labels);
            case.targets[1] = case.targets[0].clone();
            (case.targets[1][labels - 1], case.targets[3]) = (bad, vec![-5]);
            let message =
                format!("multilabel_margin: sample 1 has label {bad}, expected a class from 0 to {}", classes - 1);
            assert_eq!(case.run(rig).unwrap_err().to_string(), message);
        }
    }
    let mut case = Case::random(6, [9000, 2], 1);
    (case.targets[8500], case.targets[8999]) = (vec![2], vec![3]);
    assert_refused(case.run(rig), "multilabel_margin: sample 8500 has label 2");
    assert_matches(rig, &Case::new(&SCORES, &[&[1]]));
}

pub fn margin_names_bad_arguments(rig: &Rig) {
    let mut it = Case::new(&SCORES, &[&[1, 2], &[3]]).load(rig).unwrap();
    let (batch, problem) = (it.inputs.batch(), *it.plan.problem());
    assert_eq!(it.plan.sku().operation, Operation::MultilabelMargin);
    for (batch, message) in [
        (
            Batch { input: batch.input.shaped([2, 2, 2]), ..batch },
            "`input`: got shape [2, 2, 2], expected [rows, classes]",
        ),
        (Batch { input: batch.input.shaped([2, 0]), ..batch }, "`classes`: got 0"),
        (Batch { input: batch.targets, ..batch }, "`input`: got type i64"),
        (Batch { targets: batch.targets.shaped([4]), ..batch }, "`targets`: got shape [4], expected shape [2, 4]"),
        (Batch { targets: batch.input, ..batch }, "`targets`: got type f32"),
    ] {
        assert_refused(margin::loss(&batch, Reduction::None, it.loss.view_mut(0), &rig.stream), message);
    }
    for (problem, name) in [
        (Problem { rows: MAX_ROWS + 1, ..problem }, "`rows`"),
        (Problem { classes: MAX_CLASSES + 1, ..problem }, "`classes`"),
        (Problem { width: usize::MAX, ..problem }, "`width`"),
    ] {
        assert_refused(Plan::new(problem, rig.stream.device(), rig.preference), name);
    }
    if rig.stream.device() != Device::Cpu {
        let batch = Batch { targets: losshead::View::from(&[1, 2]).shaped([2, 1]), ..batch };
        assert_refused(
            margin::loss(&batch, Reduction::None, it.loss.view_mut(0), &rig.stream),
            "`targets`: got memory on cpu",
        );
    }
}

pub fn margin_spares_the_other_rows_of_a_bad_one_in_a_graph(rig: &Rig) {
    for (classes, labels) in SIZES {
        let mut case = Case::random(7, [3, classes], labels);
        case.targets = vec![case.targets[0].clone(); 3];
        let (mut expected, mut it) = (assert_matches(rig, &case), case.load(rig).unwrap());
        let graph = capture(rig, || it.fused(rig).unwrap());
        graph.launch().unwrap();
        assert_eq!(rig.stream.check().map(|()| it.outputs()), Ok(expected.clone()));

        case.targets[1][labels - 1] = -3;
        it.inputs.targets.overwrite(&case.targets.concat());
        graph.launch().unwrap();
        assert_refused(rig.stream.check(), "multilabel_margin: sample 1 has label -3");
        let found = it.outputs();
        expected.gradient[classes..2 * classes].fill(0.0);
        assert!(found.loss[1].is_nan() && found.loss[2] == expected.loss[2] && found.gradient == expected.gradient);
    }
}

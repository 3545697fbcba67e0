//! Seeded random problems against the reference.

use super::{Buffer, Case, FLOATS, Order, Rig, assert_matches, for_cases};
use losshead::multilabel_margin::{self as margin, Batch};
use losshead::{DType, Reduction, View, ViewMut};
use proptest::prelude::*;
use proptest::sample::select;

prop_compose! {
    fn cases()(
        seed: u64,
        shape in (1..8usize, prop_oneof![1..12usize, 12..300usize]),
        (labels, spare_width) in (prop_oneof![0..6usize, 0..150usize], prop_oneof![0..3usize, 0..400usize]),
        (dtype, spread) in (select(&FLOATS), select(&[0.01, 1.0, 30.0])),
        reduction in select(&[Reduction::None, Reduction::Sum, Reduction::Mean]),
        orders in [select(&Order::ALL), select(&Order::ALL), select(&Order::ALL)],
        (narrow_targets, upstream) in (any::<bool>(), 0..3usize),
    ) -> Case {
        let mut case = Case::random(seed, shape.into(), labels);
        case.input.iter_mut().for_each(|x| *x *= spread);
        let count = if upstream == 2 && reduction == Reduction::None { shape.0 } else { 1 };
        let upstream = (upstream > 0).then(|| [-2.5, 0.0, 0.125, 3.0, 1.0, 7.0, -1.0][..count].into());
        Case { dtype, width: labels + spare_width, reduction, upstream, orders, narrow_targets, ..case }
    }
}

pub fn margin_of_small_problems_matches_the_reference(rig: &Rig) {
    for_cases(rig, 300, cases(), |rig, case| drop(assert_matches(rig, &case)));
}

/// Both sides of each change of team, with labels at the ends of rows that are not aligned.
pub fn margin_at_every_width_of_row_matches_the_reference(rig: &Rig) {
    for (index, classes) in [15, 32, 33, 128, 129, 257, 512, 513, 1025, 8921, 16385, 140_001].into_iter().enumerate() {
        for (turn, dtype) in FLOATS.into_iter().enumerate() {
            let mut case = Case::random(index as u64, [2, classes], 5).with_dtype(dtype);
            case.targets[1] = (0..7).flat_map(|end| [end, classes as i64 - 1 - end]).collect();
            case.targets[1].extend([classes as i64 - 9; 2]);
            (case.width, case.orders) = (16, [Order::ALL[(index + turn) % 4]; 3]);
            assert_matches(rig, &case);
        }
    }
}

pub fn margin_keeps_to_a_workspace_limit_with_the_same_bits(rig: &Rig) {
    let (case, mut limited) = (Case::random(0, [5, 13_000], 12_000).with_dtype(DType::F64), rig.sibling());
    let limit = case.load(rig).unwrap().plan.workspace_size() / 2;
    limited.preference = limited.preference.with_workspace_limit(limit);
    assert!(case.load(&limited).unwrap().plan.workspace_size() <= limit);
    assert_eq!(case.run(&limited), case.run(rig));
}

/// Both sides of powers of two, and of what shared memory holds.
pub fn margin_with_any_number_of_labels_matches_the_reference(rig: &Rig) {
    for (index, labels) in [1, 2, 31, 32, 33, 63, 64, 65, 383, 384, 385, 1023, 1024, 1025, 1600].into_iter().enumerate()
    {
        for (classes, dtype) in [(500, DType::F32), (1700, FLOATS[index % 4])] {
            assert_matches(rig, &Case::random(index as u64, [3, classes], labels).with_dtype(dtype));
        }
    }
    assert_matches(rig, &Case::random(0, [1, 9000], 6000));
    for (seed, dtype) in (0..).zip(FLOATS) {
        assert_matches(rig, &Case { width: 70_000, ..Case::random(seed, [3, 900], 1500).with_dtype(dtype) });
    }
}

pub fn margin_keeps_its_precision_at_an_offset_and_near_zero(rig: &Rig) {
    for (classes, labels) in [(50, 3), (3000, 12), (3000, 500)] {
        for (offset, spread) in [(1e4, 1.0), (-1e4, 1.0), (-8191.0, 0.3), (0.0, 1e-4), (1e9, 300.0)] {
            let mut case = Case::random(8, [2, classes], labels);
            case.input.iter_mut().for_each(|x| *x = *x * spread + offset);
            assert_matches(rig, &case);
            // Like a trained model's: the labels lead by about the margin, so terms are few and small.
            case.targets[0].iter().for_each(|&label| case.input[label as usize] += 1.0 + 2.0 * spread);
            assert_matches(rig, &case);
            // One far label puts all the other thresholds in one bucket.
            case.input[case.targets[0][0] as usize] += 1e7;
            assert_matches(rig, &case);
        }
    }
}

/// Small teams, and more rows than one cube adds up.
pub fn margin_of_many_rows_matches_the_reference(rig: &Rig) {
    assert_matches(rig, &Case { reduction: Reduction::Mean, ..Case::random(9, [8300, 5], 3) });
    // More crowded rows than cubes for them.
    assert_matches(rig, &Case { reduction: Reduction::Sum, ..Case::random(10, [600, 12], 250) });
}

pub fn margin_gives_the_same_bits_from_every_call(rig: &Rig) {
    for_cases(rig, 30, cases(), |rig, case| {
        // The gradient's layout decides whether a GPU reads by vectors, and so the order of its sums.
        let case = Case { upstream: None, orders: [case.orders[0]; 3], ..case };
        let (fused, stream, mut it) = (case.run(rig).unwrap(), &rig.stream, case.load(rig).unwrap());
        let (batch, one) = (it.inputs.batch(), Buffer::floats(rig.cudarc.as_ref(), case.dtype.math(), &[1.0]));
        it.plan.forward(&batch, it.loss.view_mut(0), it.workspace.view_mut(1), stream).unwrap();
        let gradient = it.inputs.as_gradient(&mut it.gradient);
        it.plan.backward(&batch, one.view(0), gradient, it.workspace.view_mut(1), stream).unwrap();
        assert_eq!(it.outputs(), fused);

        if rig.preference.instruction_set.is_none_or(|set| set == losshead::cpu::InstructionSet::fastest()) {
            let mut easy = case.load(rig).unwrap();
            margin::loss(&batch, case.reduction, easy.loss.view_mut(0), stream).unwrap();
            assert_eq!(easy.loss.values(), fused.loss);
        }
    });
}

pub fn margin_of_thousands_of_labels_is_exact_and_repeats(rig: &Rig) {
    for (shape, labels) in [
        ([3000, 1000], 10),
        ([9000, 1001], 3),
        ([20_000, 90], 5),
        ([9000, 200], 200),
        ([140, 3000], 20_000),
        ([2100, 2501], 16),
        ([20, 4096], 1024),
        ([1, 20_000], 13_000),
        ([2, 300_000], 200),
    ] {
        let case = Case { reduction: Reduction::Mean, ..Case::random(11, shape, labels) };
        let first = assert_matches(rig, &case);
        for threads in [1, 5] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            assert!(pool.install(|| case.run(rig)).unwrap() == first, "{case:?}");
        }
    }
}

/// Needs a GPU.
pub fn margin_of_two_billion_scores(rig: &Rig) {
    let (gpu, shape @ [rows, classes]) = (rig.cudarc.as_ref().unwrap(), [16_385, 131_072]);
    let [input, mut loss, mut gradient] =
        [rows * classes, 1, rows * classes].map(|len| gpu.alloc_zeros::<f32>(len).unwrap());
    let targets = gpu.clone_htod(&vec![7; rows]).unwrap();
    let batch = Batch { input: View::from(&input).shaped(shape), targets: View::from(&targets).shaped([rows, 1]) };
    let output = ViewMut::from(&mut gradient).shaped(shape);
    margin::loss_and_gradient(&batch, Reduction::Sum, (&mut loss).into(), output, &rig.stream).unwrap();
    let (last_row, term) = (gpu.clone_dtoh(&gradient.slice((rows - 1) * classes..)).unwrap(), 1.0 / classes as f32);
    assert_eq!([last_row[7], last_row[classes - 1]], [term - 1.0, term]);
    assert_eq!(gpu.clone_dtoh(&loss).unwrap(), [rows as f32 * (1.0 - term)]);
}

/// Unscaled, a class's entry is a subnormal of f16, with too few bits.
pub fn margin_applies_upstream_before_rounding(rig: &Rig) {
    let case = Case { reduction: Reduction::Mean, upstream: Some(vec![1024.0]), ..Case::random(12, [70, 3000], 2) };
    assert_matches(rig, &case.with_dtype(DType::F16));
}

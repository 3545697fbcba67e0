//! Seeded random problems against the reference.

use super::{Buffer, Case, FLOATS, Order, Rig, Storage, assert_matches, for_cases};
use losshead::ctc::{self, InputKind};
use losshead::{DType, Reduction};
use proptest::prelude::*;
use proptest::sample::select;

pub const KINDS: [InputKind; 3] = [InputKind::Logits, InputKind::LogProbs, InputKind::Scores];

prop_compose! {
    fn storages()(
        orders in [select(&Order::ALL), select(&Order::ALL)],
        concatenated: bool,
        spare_width in 0..40usize,
        narrow_integers: [bool; 3],
        on_host: [bool; 3],
    ) -> Storage {
        Storage { input: orders[0], gradient: orders[1], concatenated, spare_width, narrow_integers, on_host }
    }
}

prop_compose! {
    fn cases()(
        seed: u64,
        shape in (0..70usize, 1..6usize, prop_oneof![2..8usize, 8..200usize]),
        labels in prop_oneof![0..6usize, 0..45usize],
        (dtype, kind, spread) in (select(&FLOATS), select(&KINDS), select(&[0.1, 1.0, 5.0, 30.0])),
        reduction in select(&[Reduction::None, Reduction::Sum, Reduction::Mean]),
        (blank, zero_infinity, upstream) in (0..200usize, any::<bool>(), 0..3usize),
        storage in storages(),
    ) -> Case {
        let mut case = Case::random(seed, shape.into(), labels).scaled(spread).with_dtype(dtype).with_kind(kind);
        let blank = blank % shape.2;
        case.targets.iter_mut().flatten().for_each(|label| *label = (*label + blank as i64) % shape.2 as i64);
        let per_sample = upstream == 2 && reduction == Reduction::None;
        Case {
            options: ctc::Options { blank, reduction, zero_infinity, ..case.options },
            upstream: (upstream > 0).then(|| [-2.5, 0.0, 0.125, 64.0, 1.0][..if per_sample { shape.1 } else { 1 }].into()),
            storage,
            ..case
        }
    }
}

pub fn small_problems_match_the_reference(rig: &Rig) {
    for_cases(rig, 400, cases(), |rig, case| drop(assert_matches(rig, &case)));
}

/// Both sides of each change of row kernel, and odd widths whose rows are not aligned.
pub fn every_width_of_row_matches_the_reference(rig: &Rig) {
    let widths =
        [2, 15, 32, 33, 64, 65, 128, 129, 257, 512, 513, 1024, 4096, 4097, 6625, 16384, 16385, 32768, 32769, 70001];
    for (index, classes) in widths.into_iter().enumerate() {
        for (turn, dtype) in FLOATS.into_iter().enumerate() {
            let mut case = Case::random(index as u64, [3, 2, classes], 2)
                .with_dtype(dtype)
                .with_kind(KINDS[(index + turn) % 5 % 3]);
            case.storage.input = Order::ALL[(index / 2 + turn) % 4];
            case.storage.gradient = if index % 5 == 4 { Order::TimeMajor } else { case.storage.input };
            assert_matches(rig, &case);
        }
    }
}

/// Both sides of a vector, a tile and a cube of tiles, with few classes and with many. The
/// longest needs its sums in global memory, and several segments on the CPU.
pub fn every_length_of_target_matches_the_reference(rig: &Rig) {
    for (index, labels) in [7, 8, 15, 16, 31, 32, 33, 64, 127, 128, 129, 260].into_iter().enumerate() {
        for (classes, dtype) in [(5, DType::F32), (700, FLOATS[index % 4])] {
            let mut case = Case::random(index as u64, [labels * 3 / 2 + index, 3, classes], labels).with_dtype(dtype);
            case.storage.concatenated = index % 3 == 0;
            assert_matches(rig, &case.scaled([1.0, 30.0][index % 2]));
        }
    }
    for dtype in FLOATS {
        let long = Case::random(1, [800, 1, 2000], 790).with_dtype(dtype);
        assert!(assert_matches(rig, &long).loss[0].is_finite());
    }
}

/// On a GPU these put three and four tiles in a cube, with and without shared desks, and give a chunk one plane or two.
pub fn wide_batches_of_long_targets_match_the_reference(rig: &Rig) {
    for (shape, labels, spread) in [([150, 110, 32], 100, 1.0), ([120, 100, 33], 70, 30.0)] {
        assert_matches(rig, &Case::random(2, shape, labels).scaled(spread));
    }
}

pub fn forward_backward_fused_and_easy_calls_give_the_same_bits(rig: &Rig) {
    for_cases(rig, 40, cases(), |rig, case| {
        // The gradient's layout decides whether a GPU reads by vectors, and so the order of its sums.
        let case = Case { upstream: None, storage: Storage { gradient: case.storage.input, ..case.storage }, ..case };
        let (gpu, stream, fused) = (rig.cudarc.as_ref(), &rig.stream, rig.run(&case));
        let mut apart = rig.load(&case).unwrap();
        let (batch, one) = (apart.inputs.batch(), Buffer::floats(gpu, case.dtype.math(), &[1.0]));
        let mut small = Buffer::workspace(gpu, apart.plan.forward_workspace_size());
        apart.plan.forward(&batch, apart.loss.view_mut(0), small.view_mut(1), stream).unwrap();
        let gradient = apart.inputs.as_gradient(&mut apart.gradient);
        apart.plan.backward(&batch, one.view(0), gradient, apart.workspace.view_mut(1), stream).unwrap();
        assert_eq!(apart.outputs(), fused);

        if rig.preference.instruction_set.is_none_or(|set| set == losshead::cpu::InstructionSet::fastest()) {
            let mut easy = rig.load(&case).unwrap();
            ctc::loss(&batch, case.options, easy.loss.view_mut(0), stream).unwrap();
            assert_eq!(easy.loss.values(), fused.loss);
            let mut easy = rig.load(&case).unwrap();
            let gradient = easy.inputs.as_gradient(&mut easy.gradient);
            ctc::loss_and_gradient(&batch, case.options, easy.loss.view_mut(0), gradient, stream).unwrap();
            assert_eq!(easy.outputs(), fused);
        }
    });
}

//! The cuDNN back end.

use super::{Case, Order, Outputs, Rig, assert_refused, capture, for_cases};
use losshead::ctc::InputKind;
use losshead::{Backend, DType, Precision, Reduction};
use proptest::prelude::*;
use proptest::sample::select;

fn pinned(rig: &Rig, deterministic: bool) -> Rig {
    let preference = rig.preference.with_backend(Backend::Cudnn).with_precision(Precision::Reduced);
    Rig { preference: preference.with_determinism(deterministic), ..rig.sibling() }
}

pub fn with_host_labels(mut case: Case) -> Case {
    case.storage.on_host = [true; 3];
    case
}

/// To the accuracy that docs/ctc.md states for this back end. What must be zero or infinite is exact.
#[track_caller]
pub fn assert_near(case: &Case, found: &Outputs) {
    let (expected, upstream) =
        (case.expected(), case.upstream.iter().flatten().fold(1.0, |top: f64, it| top.max(it.abs())));
    for (&found, &expected) in found.loss.iter().zip(&expected.loss) {
        let is_close = expected.is_finite() && expected != 0.0 && (found - expected).abs() <= 1e-4 * expected.max(1.0);
        assert!(found == expected || is_close, "loss {found}, expected {expected}: {case:?}");
    }
    for (row, expected) in found.gradient.chunks(case.shape[2]).zip(expected.gradient.chunks(case.shape[2])) {
        let bound = if expected.iter().all(|&entry| entry == 0.0) { 0.0 } else { 1e-3 * upstream };
        assert!(
            row.iter().zip(expected).all(|(a, b)| (a - b).abs() <= bound),
            "{row:?}, expected {expected:?}: {case:?}"
        );
    }
}

prop_compose! {
    /// Short inputs and few classes, so that many targets are empty or do not fit.
    fn cases()(
        seed: u64,
        shape in (prop_oneof![0..8usize, 8..60usize], 1..6usize, prop_oneof![2..5usize, 5..90usize]),
        labels in prop_oneof![0..3usize, 0..20usize],
        (dtype, kind) in (select(&[DType::F32, DType::F64]), select(&[InputKind::Logits, InputKind::LogProbs])),
        reduction in select(&[Reduction::None, Reduction::Sum, Reduction::Mean]),
        (zero_infinity, concatenated, upstream) in (any::<bool>(), any::<bool>(), 0..3usize),
        order in select(&[Order::TimeMajor, Order::BatchMajor, Order::Offset]),
    ) -> Case {
        let mut case = with_host_labels(Case::random(seed, shape.into(), labels).with_dtype(dtype).with_kind(kind));
        (case.options.reduction, case.options.zero_infinity) = (reduction, zero_infinity);
        (case.storage.input, case.storage.gradient, case.storage.concatenated) = (order, order, concatenated);
        let count = if upstream == 2 && reduction == Reduction::None { shape.1 } else { 1 };
        Case { upstream: (upstream > 0).then(|| [-2.5, 0.0, 0.125, 64.0, 1.0][..count].into()), ..case }
    }
}

pub fn cudnn_gives_what_our_kernels_do(rig: &Rig) {
    for_cases(&pinned(rig, true), 200, cases(), |rig, case| {
        let found = rig.run(&case);
        assert_near(&case, &found);
        assert_eq!(rig.run(&case), found, "it claims to be deterministic");

        let mut it = rig.load(&case).unwrap();
        let workspace = it.workspace.view_mut(1).shaped([it.plan.forward_workspace_size()]);
        it.plan.forward(&it.inputs.batch(), it.loss.view_mut(0), workspace, &rig.stream).unwrap();
        assert_near(&case, &Outputs { loss: it.loss.values(), ..found });
    });
}

pub fn cudnn_has_a_result_for_every_degenerate_batch(rig: &Rig) {
    let no_frames = Case { input_lengths: vec![0, 0, 3], ..Case::zeros(3, 4, &[&[], &[1], &[2, 2]]) };
    for case in [Case::zeros(3, 4, &[]), Case::zeros(0, 4, &[&[], &[1]]), Case::zeros(3, 1, &[&[]]), no_frames] {
        let case = with_host_labels(case);
        assert_near(&case, &pinned(rig, true).run(&case));
    }
}

/// In an empty target, in one without a path, and in an ordinary one.
pub fn cudnn_treats_masks_and_poison_as_our_kernels_do(rig: &Rig) {
    let (cudnn, infinity) = (pinned(rig, true), f64::INFINITY);
    let changes: [&[(usize, f64)]; 5] = [
        &[(0, -infinity)],
        &[(0, -1e15)],
        &[(0, -infinity), (1, -infinity), (2, -infinity)],
        &[(2, f64::NAN)],
        &[(1, infinity)],
    ];
    for (sample, change, zero_infinity) in
        (0..3).flat_map(|sample| changes.into_iter().flat_map(move |it| [(sample, it, false), (sample, it, true)]))
    {
        // The manual promises nothing for these in a sample that cuDNN does.
        if sample == 2 && (change.len() > 1 || change[0].1 == infinity) {
            continue;
        }
        let mut case = with_host_labels(Case::zeros(3, 3, &[&[], &[1, 1, 1], &[1]]));
        let row = case.row(1, sample);
        change.iter().for_each(|&(class, value)| case.input[row.start + class] = value);
        case.options.zero_infinity = zero_infinity;
        let (found, expected) = (cudnn.run(&case), rig.run(&case));
        let agree = |(a, b): (&f64, &f64)| {
            a == b || (a.is_nan() && b.is_nan()) || (b.is_finite() && (a - b).abs() <= 1e-4 * b.abs().max(1.0))
        };
        let mut pairs = found.loss.iter().zip(&expected.loss).chain(found.gradient.iter().zip(&expected.gradient));
        assert!(pairs.all(agree), "sample {sample}, {change:?}: {found:?}, expected {expected:?}");
    }
}

pub fn cudnn_takes_long_targets_only_without_determinism(rig: &Rig) {
    let case = |labels| with_host_labels(Case::random(0, [400, 1, 30], labels));
    assert_refused(pinned(rig, true).try_run(&case(256)), "cuDNN's CTC takes up to 255 labels");
    for (dtype, most, bound) in [(DType::F32, 2047, 5e-2), (DType::F64, 1024, 1e-9)] {
        let long = |labels| with_host_labels(Case::random(0, [2600, 1, 30], labels)).with_dtype(dtype);
        assert_refused(pinned(rig, false).try_run(&long(most + 1)), &format!("cuDNN's CTC takes up to {most} labels"));
        let mut case = long(most);
        case.options.reduction = Reduction::Sum;
        let (found, expected) = (pinned(rig, false).run(&case), case.expected());
        assert!(
            (found.loss[0] / expected.loss[0] - 1.0).abs() <= 1e-4,
            "{:?}, expected {:?}",
            found.loss,
            expected.loss
        );
        assert!(found.gradient.iter().zip(&expected.gradient).all(|(a, b)| (a - b).abs() <= bound), "{dtype}");
    }
    for (labels, variant) in [(255, "deterministic"), (20, "nondeterministic"), (256, "nondeterministic")] {
        let lax = pinned(rig, labels == 255);
        let (sku, promise) = (lax.plan(&case(labels)).sku(), lax.plan(&case(labels)).precision_guarantee());
        assert_eq!((sku.backend, &*sku.variant), (Backend::Cudnn, variant));
        assert_eq!((promise.precision, promise.deterministic), (Precision::Reduced, labels == 255));
        assert_near(&case(labels), &lax.run(&case(labels)));
    }
}

pub fn cudnn_names_what_it_cannot_do(rig: &Rig) {
    let (cudnn, case) = (pinned(rig, true), with_host_labels(Case::zeros(3, 4, &[&[1], &[2]])));
    let exact = Rig { preference: rig.preference.with_backend(Backend::Cudnn), ..rig.sibling() };
    assert_refused(exact.try_run(&case), "cuDNN's CTC can underflow");
    let changed = |change: fn(&mut Case)| {
        let mut case = case.clone();
        change(&mut case);
        cudnn.try_run(&case)
    };
    assert_refused(changed(|it| it.dtype = DType::Bf16), "cuDNN's CTC takes no bf16");
    assert_refused(changed(|it| it.options.blank = 3), "cuDNN's CTC needs the blank to be class 0, not 3");
    assert_refused(changed(|it| it.options.input_kind = InputKind::Scores), "cuDNN's CTC always normalises");
    assert_refused(changed(|it| it.storage.on_host[0] = false), "`targets`: got device memory");
    assert_refused(changed(|it| it.storage.input = Order::Gapped), "`input`: got strides");
    assert_refused(changed(|it| it.storage.gradient = Order::BatchMajor), "`gradient`: got strides");
    assert_refused(changed(|it| it.targets[1][0] = 4), "ctc: sample 1 has label 4");
    assert_refused(super::margin::Case::random(0, [2, 5], 1).run(&cudnn), "`backend`: got cudnn, expected native");

    let mut it = cudnn.load(&case).unwrap();
    let mut native = rig.load(&Case::zeros(3, 4, &[&[1]])).unwrap();
    rig.stream.check().unwrap();
    capture(&cudnn, || {
        assert_refused(it.fused(&cudnn.stream), "cuDNN's CTC reads labels on the host");
        native.fused(&cudnn.stream).unwrap();
    });
}

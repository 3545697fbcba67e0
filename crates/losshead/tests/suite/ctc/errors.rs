//! Bad arguments, and what a plan says of itself.

use super::{Buffer, Case, Rig, assert_matches, assert_refused};
use losshead::ctc::{Batch, MAX_BATCH, MAX_COUNT, MAX_FRAMES, Options, Plan, Problem, Targets};
use losshead::{Backend, DType, Operation, View};

/// Cases whose sample 1 is bad, each with its message.
pub fn bad_samples() -> Vec<(Case, String)> {
    let good = Case::zeros(4, 5, &[&[1, 2], &[3, 4], &[2]]);
    let labelled = |label| Case { targets: vec![vec![1, 2], vec![3, label], vec![2]], ..good.clone() };
    let with_frames = |length| Case { input_lengths: vec![4, length, 4], ..good.clone() };
    let with_labels = |length| Case { false_lengths: Some(vec![2, length, 1]), ..good.clone() };
    let mut cases = vec![(labelled(0), "has the blank (0) in its target".to_owned())];
    for value in [5, -1, 1 << 32 | 1, i64::MIN, i64::MAX] {
        cases.push((labelled(value), format!("has label {value}, expected a class from 0 to 4")));
        cases.push((with_frames(value), format!("has input length {value}, expected 0 to 4")));
        cases.push((with_labels(value), format!("has target length {value}, expected 0 to 2")));
    }
    cases.into_iter().map(|(case, text)| (case, format!("ctc: sample 1 {text}"))).collect()
}

pub fn bad_labels_and_lengths_are_named(rig: &Rig) {
    for on_host in [[true; 3], [false; 3], [true, false, false], [false, true, true]] {
        for (mut case, message) in bad_samples() {
            case.storage.on_host = on_host;
            assert_eq!(rig.try_run(&case).unwrap_err().to_string(), message);
        }
        for (lengths, sum) in [(vec![2, 2], 4), (vec![1, 1], 2)] {
            let mut case = Case { false_lengths: Some(lengths), ..Case::zeros(4, 5, &[&[1, 2], &[3]]) };
            (case.storage.concatenated, case.storage.on_host) = (true, on_host);
            let message =
                format!("ctc: sample 1 brings the sum of the target lengths to {sum}, but `targets` has 3 labels");
            assert_eq!(rig.try_run(&case).unwrap_err().to_string(), message);
        }
        // A target that is too long to have a path is still checked.
        let mut case = Case::zeros(1, 3, &[&[1, 2, 0]]);
        case.storage.on_host = on_host;
        assert!(rig.try_run(&case).unwrap_err().to_string().contains("the blank"));
    }
    assert_matches(rig, &Case::random(0, [9, 2, 5], 3));
}

pub fn mismatched_views_are_named(rig: &Rig) {
    let (gpu, stream, shape) = (rig.cudarc.as_ref(), &rig.stream, [4, 2, 5]);
    let mut it = rig.load(&Case::zeros(4, 5, &[&[1, 2], &[3]])).unwrap();
    let (batch, doubles) = (it.inputs.batch(), Buffer::floats(gpu, DType::F64, &[0.0; 40]));
    let wrong_batches = [
        (
            Batch { input: batch.input.shaped([2, 4, 5]), ..batch },
            "`input`: got shape [2, 4, 5], expected shape [4, 2, 5]",
        ),
        (Batch { input: doubles.view(0).shaped(shape), ..batch }, "`input`: got type f64, expected f32"),
        (
            Batch { input: batch.input.strided(shape, [11, 5, 1]), ..batch },
            "`input`: got a buffer of 40 elements, expected 43",
        ),
        (Batch { input: batch.input.strided(shape, [usize::MAX; 3]), ..batch }, "`input`: got a buffer of 40 elements"),
        (Batch { targets: batch.targets.shaped([4]), ..batch }, "`targets`: got shape [4], expected shape [2, 2]"),
        (Batch { input_lengths: View::from(&[4]), ..batch }, "`input_lengths`: got shape [1], expected shape [2]"),
        (
            Batch { target_lengths: View::from(&[2.0f32, 1.0]), ..batch },
            "`target_lengths`: got type f32, expected i32 or i64",
        ),
    ];
    for (batch, message) in wrong_batches {
        assert_refused(it.plan.forward(&batch, it.loss.view_mut(0), it.workspace.view_mut(0), stream), message);
    }
    assert_refused(
        it.plan.forward(&batch, it.loss.view_mut(1), it.workspace.view_mut(0), stream),
        "`loss`: got shape [1]",
    );

    let short = format!("`workspace`: got {} bytes, expected at least", it.plan.workspace_size() - 1);
    let overlap =
        "`gradient`: got strides [5, 5, 1] for shape [4, 2, 5], expected an output whose elements do not overlap";
    for (strides, skipped, message) in [([10, 5, 1], 2, &*short), ([5, 5, 1], 0, overlap)] {
        let gradient = it.gradient.view_mut(0).strided(shape, strides);
        assert_refused(
            it.plan.fused(&batch, None, it.loss.view_mut(0), gradient, it.workspace.view_mut(skipped), stream),
            message,
        );
    }
    let (upstream, gradient) = (batch.input.shaped([3]), it.gradient.view_mut(0).shaped(shape));
    assert_refused(
        it.plan.backward(&batch, upstream, gradient, it.workspace.view_mut(0), stream),
        "`upstream`: got shape [3]",
    );
    assert_refused(
        Problem::of(&Batch { input: batch.input.shaped([40]), ..batch }, Options::default()),
        "`input`: got shape [40]",
    );
    let untouched = it.outputs();
    assert!(untouched.loss.iter().chain(&untouched.gradient).all(|value| value.is_nan()));
}

pub fn sizes_past_the_limits_are_refused(rig: &Rig) {
    let good = *rig.plan(&Case::zeros(4, 5, &[&[1]])).problem();
    let wrong = [
        (Problem { frames: MAX_FRAMES + 1, ..good }, "`frames`: got 16777217, expected at most 16777216"),
        (Problem { batch: usize::MAX, ..good }, "`batch`"),
        (Problem { classes: MAX_COUNT + 1, ..good }, "`classes`"),
        (Problem { frames: MAX_FRAMES, batch: MAX_BATCH, ..good }, "`frames x batch`"),
        (Problem { targets: Targets::Padded { width: usize::MAX }, ..good }, "`labels in targets`"),
        (Problem { classes: 0, ..good }, "`blank`: got 0, expected less than the number of classes, 0"),
        (Problem { options: Options { blank: 5, ..good.options }, ..good }, "`blank`: got 5"),
        (Problem { dtype: DType::I32, ..good }, "`input`: got type i32, expected f16 or bf16 or f32 or f64"),
    ];
    for (problem, message) in wrong {
        assert_refused(Plan::new(problem, rig.stream.device(), rig.preference), message);
    }
    let largest = Problem {
        frames: MAX_FRAMES,
        batch: 32,
        classes: MAX_COUNT,
        targets: Targets::Padded { width: MAX_FRAMES },
        ..good
    };
    assert!(Plan::new(largest, rig.stream.device(), rig.preference).unwrap().workspace_size() > 1 << 50);
}

pub fn a_workspace_limit_is_kept_or_refused(rig: &Rig) {
    let free = rig.plan(&Case::random(0, [200, 4, 40], 30));
    let limited = |bytes| Plan::new(*free.problem(), rig.stream.device(), rig.preference.with_workspace_limit(bytes));
    assert_eq!(limited(free.workspace_size()).unwrap().workspace_size(), free.workspace_size());
    assert_refused(limited(100), "`workspace_limit`: got 100 bytes, expected at least");
}

pub fn a_plan_describes_itself(rig: &Rig) {
    let plan = rig.plan(&Case::random(0, [200, 4, 40], 30).with_dtype(DType::Bf16));
    let (sku, guarantee) = (plan.sku(), plan.precision_guarantee());
    assert_eq!((sku.operation, sku.dtype, sku.backend), (Operation::Ctc, DType::Bf16, Backend::Native));
    let architecture = rig.preference.instruction_set.map_or("sm_".into(), |set| set.to_string());
    assert!(sku.to_string().starts_with(&format!("ctc/bf16/{architecture}")), "{sku}");
    assert_eq!((guarantee.math, guarantee.deterministic, guarantee.bit_stable), (DType::F32, true, true));
    assert!(plan.forward_workspace_size() < plan.workspace_size());
}

//! Heads whose results are known.

use super::random::cramped;
use super::{Case, Inner, Rig, assert_matches, assert_refused, ctc, entropy};
use losshead::ctc::InputKind;
use losshead::head::{Layer, Plan, Problem, Request};
use losshead::{DType, Device, Reduction, Stream, View, ViewMut, cross_entropy};

fn tokens(dtype: DType, classes: usize, targets: &[i64], reduction: Reduction) -> entropy::Case {
    let mut case = entropy::Case { dtype, ..entropy::Case::new(&vec![0.0; classes], targets) };
    case.options.reduction = reduction;
    case
}

/// A running sum in bf16 would stall, at 1024 with chunks of eight rows.
pub fn head_sums_the_weight_gradient_in_f32(rig: &Rig) {
    for rows in [512, 4096] {
        let inner = Inner::Entropy(tokens(DType::Bf16, 2, &vec![0; rows], Reduction::Sum));
        let case = Case {
            tensors: [vec![1.0; rows], vec![0.0; 2], vec![0.0; 2]],
            wants: [false, true, false],
            ..Case::random(0, inner, 1)
        };
        assert_eq!(
            assert_matches(&cramped(rig, &case, 0), &case).gradients[1],
            [-(rows as f64) / 2.0, rows as f64 / 2.0]
        );
    }
}

/// Unscaled, the small class's gradient would be zero in f16, and with the large upstream one the label's infinite.
pub fn head_keeps_small_and_large_terms_in_f16(rig: &Rig) {
    for (upstream, weight) in [(1.0, 1.0), (2f64.powi(-30), 1.0), (2f64.powi(30), 1.0), (1.0, 4096.0)] {
        let mut inner = tokens(DType::F16, 3, &[1; 64], Reduction::Mean);
        (inner.upstream, inner.weights) = (Some(vec![upstream]), Some(vec![weight; 3]));
        let tensors = [vec![1.0; 64], vec![0.0, -1.0, -16.0], vec![0.0; 3]];
        let found = assert_matches(rig, &Case { tensors, is_wide: true, ..Case::random(0, Inner::Entropy(inner), 1) });
        let expected = upstream * (-16f64).exp() / (1.0 + (-1f64).exp());
        assert!((found.gradients[1][2] / expected - 1.0).abs() < 1e-3, "{:?}, expected {expected}", found.gradients[1]);
    }
}

/// As when the square root is taken of an ignored row's zero.
pub fn head_lets_no_other_upstream_gradient_swamp_a_row(rig: &Rig) {
    let with = |targets: &[i64], upstream: &[f64]| {
        let inner =
            entropy::Case { upstream: Some(upstream.to_vec()), ..tokens(DType::F16, 3, targets, Reduction::None) };
        Case::random(0, Inner::Entropy(inner), 4).run(rig).unwrap().gradients
    };
    let usual = with(&[0, -100, 2], &[1.0; 3]);
    assert!([f64::INFINITY, 1e30].into_iter().all(|it| with(&[0, -100, 2], &[1.0, it, 1.0]) == usual));
    assert_eq!(with(&[0, 1, 2], &[1.0, f64::INFINITY, 1.0])[0][..4], usual[0][..4]);
}

/// Zero times that weight is NaN, in the rows that only pad a chunk.
pub fn head_gives_no_gradient_to_a_class_that_its_weight_masks(rig: &Rig) {
    for dtype in [DType::F32, DType::Bf16] {
        let inner = Inner::Entropy(tokens(dtype, 3, &[0; 4], Reduction::Sum));
        let tensors = [vec![1.0; 4], vec![0.0, f64::NEG_INFINITY, 0.0], vec![0.0; 3]];
        let case = Case { tensors, has_bias: false, wants: [false, true, false], ..Case::random(0, inner, 1) };
        assert_eq!(case.run(rig).unwrap().gradients[1], [-2.0, 0.0, 2.0]);
    }
}

/// The padded copy of this weight would take 50 kB, and the sums of its gradient twice that.
pub fn head_keeps_to_a_limit_that_has_no_room_for_padding(rig: &Rig) {
    let case = Case::random(0, Inner::Entropy(tokens(DType::Bf16, 401, &[0, 400], Reduction::Sum)), 64);
    let limited = Rig { preference: rig.preference.with_workspace_limit(140_000), ..rig.sibling() };
    assert_matches(&limited, &Case { has_bias: false, is_wide: true, wants: [true, true, false], ..case });
}

pub fn head_with_every_row_ignored_has_a_nan_mean_and_no_gradient(rig: &Rig) {
    for (dtype, is_captured) in [(DType::F32, false), (DType::F16, false), (DType::F16, true)] {
        let inner = Inner::Entropy(tokens(dtype, 5, &[-100; 3], Reduction::Mean));
        let found = assert_matches(rig, &Case { is_captured, ..Case::random(0, inner, 4) });
        assert!(found.loss[0].is_nan() && found.gradients.concat().iter().all(|&entry| entry == 0.0));
    }
}

pub fn head_names_a_bad_sample_by_its_place_in_the_batch(rig: &Rig) {
    let refusal = |inner| {
        let case = Case::random(0, inner, 4);
        case.run(&cramped(rig, &case, 0))
    };
    let labels: Vec<_> = (0..40).map(|row| if row == 33 { 5 } else { [0, -100][row % 2] }).collect();
    assert_refused(
        refusal(Inner::Entropy(tokens(DType::F32, 5, &labels, Reduction::Sum))),
        "cross_entropy: sample 33 has label 5",
    );
    let speech = ctc::Case { input_lengths: vec![6, 5, 7], ..ctc::Case::zeros(7, 4, &[&[1], &[2], &[3, 4]]) };
    assert_refused(refusal(Inner::Ctc(speech.clone())), "ctc: sample 2 has label 4");
    let too_long = ctc::Case { input_lengths: vec![6, 8, 7], targets: vec![vec![1]; 3], ..speech.clone() };
    assert_refused(refusal(Inner::Ctc(too_long)), "ctc: sample 1 has input length 8");
    assert_refused(
        Case::random(0, Inner::Ctc(speech.with_kind(InputKind::LogProbs)), 4).run(rig),
        "`input_kind`: got LogProbs",
    );
}

pub fn head_names_tensors_that_do_not_fit(rig: &Rig) {
    let (zeros, stream) = ([0.0f32; 6], Stream::cpu());
    let batch = cross_entropy::Batch { input: View::from(&zeros[..2]), targets: View::from(&[0]), weights: None };
    let (loss, weight) =
        (cross_entropy::Problem::of(&batch, Default::default()).unwrap(), View::from(&zeros).shaped([3, 2]));
    let problem = |weight, bias| Problem::of(loss, Layer { weight, bias }, &mut Request::default(), &stream);
    assert_refused(problem(View::from(&zeros), None), "`weight`: got shape [6], expected [classes, hidden]");
    assert_refused(problem(weight.transposed(), None), "`weight`: got shape [2, 3], expected shape [2, 2]");
    assert_refused(problem(weight, Some(View::from(&[0.0f64; 3]))), "`bias`: got type f64, expected f32");

    let plan = Plan::new(problem(weight, None).unwrap(), Device::Cpu, rig.preference).unwrap();
    let (mut workspace, mut gradient) = (vec![0u8; plan.workspace_size()], [0.0f32; 2]);
    let mut run = |layer, request| plan.run(&batch, layer, request, ViewMut::from(&mut workspace), &stream);
    assert_refused(
        run(Layer { weight: weight.strided([3, 2], [1, 3]), bias: None }, Request::default()),
        "`weight`: got Some(",
    );
    let more = Request { input_gradient: Some(ViewMut::from(&mut gradient)), ..Request::default() };
    assert_refused(run(Layer { weight, bias: None }, more), "`input_gradient`: got one, expected none, as planned");
}

//! Small inputs whose results are known, each for a fault that CTC libraries are prone to.

use super::{Case, Rig, assert_close, assert_matches};
use losshead::ctc::InputKind;
use losshead::{DType, Reduction};

const INFINITY: f64 = f64::INFINITY;

pub fn an_empty_target_is_all_blanks(rig: &Rig) {
    for reduction in [Reduction::None, Reduction::Mean] {
        let mut case = Case::zeros(3, 4, &[&[]]);
        case.options.reduction = reduction;
        let found = rig.run(&case);
        assert_close(&found.loss, &[4.158883]);
        assert_close(&found.gradient, &[-0.75, 0.25, 0.25, 0.25].repeat(3));
    }
}

pub fn repeated_labels_need_a_blank_between_them(rig: &Rig) {
    assert_close(&rig.run(&Case::zeros(2, 3, &[&[2, 2]])).loss, &[INFINITY]);
    assert_close(&rig.run(&Case::zeros(3, 3, &[&[2, 2]])).loss, &[3.295837]);
}

pub fn zero_infinity_silences_only_the_sample_without_a_path(rig: &Rig) {
    let mut case = Case::zeros(2, 3, &[&[2, 2], &[1, 2]]);
    (case.options.reduction, case.options.zero_infinity) = (Reduction::Mean, true);
    let found = rig.run(&case);
    assert_close(&found.loss, &[0.549306]);
    assert_eq!([&found.gradient[case.row(0, 0)], &found.gradient[case.row(1, 0)]], [[0.0; 3]; 2]);
    assert_close(&found.gradient[case.row(0, 1)], &[1.0 / 12.0, -1.0 / 6.0, 1.0 / 12.0]);
}

pub fn a_target_longer_than_its_input_has_no_path(rig: &Rig) {
    for (zero_infinity, loss) in [(false, INFINITY), (true, 0.0)] {
        let mut case = Case::zeros(2, 4, &[&[1, 2, 3]]);
        case.options.zero_infinity = zero_infinity;
        let found = rig.run(&case);
        assert_eq!((found.loss, found.gradient), (vec![loss], vec![0.0; 8]));
    }
}

/// The rig fills the gradient, the workspace and the input's padding with NaN.
pub fn padded_frames_get_exact_zeros(rig: &Rig) {
    let case = Case { input_lengths: vec![2, 4], ..Case::zeros(4, 3, &[&[1], &[1]]) };
    let found = assert_matches(rig, &case);
    assert_close(&found.loss, &[3f64.ln(), 2.091864]);
    assert_eq!([&found.gradient[case.row(2, 0)], &found.gradient[case.row(3, 0)]], [[0.0; 3]; 2]);
}

pub fn labels_are_not_limited_to_255(rig: &Rig) {
    let target = [1, 2].repeat(128);
    let found = assert_matches(rig, &Case::zeros(300, 3, &[&target[..255], &target]));
    assert_close(&found.loss, &[176.187522, 178.534785]);
}

pub fn the_blank_can_be_any_class(rig: &Rig) {
    let mut case = Case { input: [0.5, 0.3, 0.2, 0.1, 0.3, 0.6].map(f64::ln).into(), ..Case::zeros(2, 3, &[&[1]]) };
    case.options.blank = 2;
    assert_close(&rig.run(&case).loss, &[1.108663]);
}

pub fn a_class_at_minus_infinity_is_harmless(rig: &Rig) {
    let found = rig.run(&Case { input: [0.0, 0.0, -INFINITY].repeat(2), ..Case::zeros(2, 3, &[&[1]]) });
    assert_close(&found.loss, &[0.287682]);
    assert_close(&found.gradient, &[1.0 / 6.0, -1.0 / 6.0, 0.0].repeat(2));
}

pub fn twenty_thousand_frames_keep_their_gradient(rig: &Rig) {
    let found = assert_matches(rig, &Case::zeros(20_000, 4, &[&[1, 2, 3]]));
    assert_close(&found.loss, &[27673.045398]);
    assert_close(&found.gradient[..4], &[-0.7497, 0.2497, 0.25, 0.25]);
}

pub fn each_input_kind_has_its_own_gradient(rig: &Rig) {
    let (through_softmax, bare) = ([0.0, -1.0 / 3.0, 1.0 / 3.0], [-1.0 / 3.0, -2.0 / 3.0, 0.0]);
    for (kind, frame) in
        [(InputKind::Logits, through_softmax), (InputKind::LogProbs, through_softmax), (InputKind::Scores, bare)]
    {
        let found = rig.run(&Case { input: vec![-3f64.ln(); 6], ..Case::zeros(2, 3, &[&[1]]) }.with_kind(kind));
        assert_close(&found.loss, &[3f64.ln()]);
        assert_close(&found.gradient, &frame.repeat(2));
    }
}

pub fn half_precision_losses_come_back_in_f32(rig: &Rig) {
    for dtype in [DType::F16, DType::Bf16] {
        assert_close(&assert_matches(rig, &Case::zeros(1000, 64, &[&[5]]).with_dtype(dtype)).loss, &[4145.7597]);
    }
}

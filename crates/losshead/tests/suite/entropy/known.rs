//! Cases whose results are known.

use super::{Buffer, Case, FLOATS, Rig, assert_close, assert_matches, assert_refused, least_finite};
use losshead::cross_entropy::{Batch, Options, loss_and_gradient};
use losshead::{DType, Reduction, View, ViewMut, bf16};

/// The figures are PyTorch's.
pub fn entropy_smooths_and_weighs_as_pytorch_does(rig: &Rig) {
    let mut case = Case { weights: Some(vec![1.0, 2.0, 0.5]), ..Case::new(&[0.5, -1.0, 2.0], &[1, -100, 2]) };
    case.options = Options { label_smoothing: 0.25, ..Options::default() };
    let found = assert_matches(rig, &case);
    assert_close(&found.loss, &[2.537289]);
    assert_close(&found.gradient[..3], &[0.092291, -0.638636, 0.546345]);
}

pub fn entropy_with_every_row_ignored_has_a_nan_mean_and_no_gradient(rig: &Rig) {
    for targets in [&[-100, -100][..], &[]] {
        for (reduction, is_nan) in [(Reduction::Mean, true), (Reduction::Sum, false)] {
            let found = assert_matches(
                rig,
                &Case { options: Options { reduction, ..Options::default() }, ..Case::new(&[0.0; 3], targets) },
            );
            assert!(if is_nan { found.loss[0].is_nan() } else { found.loss[0] == 0.0 });
        }
    }
}

pub fn entropy_can_ignore_a_class(rig: &Rig) {
    let mut case = Case::new(&[0.0; 4], &[0, 1]);
    case.options.ignore_index = 0;
    assert_close(&assert_matches(rig, &case).loss, &[0.0, 4f64.ln()]);
}

pub fn entropy_masks_and_offsets_cost_no_precision(rig: &Rig) {
    for (dtype, features) in FLOATS.into_iter().flat_map(|dtype| [0, 1, 8].map(|features| (dtype, features))) {
        for mask in [f64::NEG_INFINITY, least_finite(dtype).max(-1e15), least_finite(dtype)] {
            let case = Case::new(&[1.0, mask, 0.5, mask, -2.0], &[0, 4].repeat(1 + features)).with_features(features);
            assert_matches(rig, &Case { dtype, ..case });
        }
    }
    assert_eq!(assert_matches(rig, &Case::new(&[0.0, f64::NEG_INFINITY], &[1])).loss, [f64::INFINITY]);
    let mut shifted = Case::random(0, [1, 4, 300]).with_features(3);
    shifted.input.iter_mut().for_each(|x| *x += 1e4);
    assert_matches(rig, &shifted);
    // A masked class costs infinity under smoothing, unless it has no weight.
    let smoothed = Case::new(&[0.0, f64::NEG_INFINITY, 1.0], &[0]).with_features(2);
    assert_eq!(assert_matches(rig, &smoothed).loss, [f64::INFINITY]);
    assert!(assert_matches(rig, &Case { weights: Some(vec![1.0, 0.0, 1.0]), ..smoothed }).loss[0].is_finite());
}

pub fn entropy_poison_spoils_one_row(rig: &Rig) {
    let sizes = [(2, 5, 0), (2, 5, 8), (20, 5, 0), (20, 5, 10), (2, 300, 10), (2, 9000, 0)];
    for ((rows, classes, features), poison) in sizes.into_iter().flat_map(|it| [(it, f64::NAN), (it, f64::INFINITY)]) {
        let mut case =
            Case { targets: [0, 1].repeat(rows / 2), ..Case::random(1, [1, rows, classes]) }.with_features(features);
        let clean = assert_matches(rig, &case);
        case.input[classes - 1] = poison;
        let found = case.run(rig).unwrap();
        assert!(found.loss[0].is_nan() && found.gradient[..classes].iter().all(|entry| entry.is_nan()), "{case:?}");
        assert_eq!((found.loss[1], &found.gradient[classes..]), (clean.loss[1], &clean.gradient[classes..]));
    }
}

pub fn entropy_names_the_first_bad_label_and_bad_options(rig: &Rig) {
    let case = Case::new(&[0.0; 3], &[0, 3, -1, 1]);
    let late = case.run(rig).and_then(|found| {
        assert!(found.loss[1].is_nan() && found.gradient[3..9] == [0.0; 6] && found.loss[3] == found.loss[0]);
        rig.stream.check()
    });
    assert_refused(late, "cross_entropy: sample 1 has label 3, expected a class from 0 to 2");
    let with = |change: fn(&mut Case)| {
        let mut case = Case::new(&[0.0; 3], &[0]);
        change(&mut case);
        case.run(rig)
    };
    assert_refused(with(|it| it.options.label_smoothing = 1.5), "`label_smoothing`: got 1.5, expected 0 to 1");
    assert_refused(with(|it| it.options.z_loss = f64::NAN), "`z_loss`: got NaN");
    assert_refused(with(|it| it.options.softcap = Some(0.0)), "`softcap`: got 0");
    assert_refused(with(|it| it.weights = Some(vec![1.0])), "`weights`: got shape [1], expected shape [3]");
}

pub fn entropy_of_two_billion_logits(rig: &Rig) {
    let ([rows, classes], options) = ([16385, 1 << 17], Options { reduction: Reduction::None, ..Options::default() });
    let (targets, last_row) = (Buffer::integers(rig.cudarc.as_ref(), false, &vec![7; rows]), (rows - 1) * classes..);
    let mut loss = Buffer::floats(rig.cudarc.as_ref(), DType::F32, &vec![0.0; rows]);
    let mut run = |input: View, gradient: ViewMut| {
        let batch = Batch { input: input.shaped([rows, classes]), targets: targets.view(0), weights: None };
        loss_and_gradient(&batch, options, loss.view_mut(0), gradient.shaped([rows, classes]), &rig.stream).unwrap();
    };
    let last_row = if let Some(gpu) = &rig.cudarc {
        let [input, mut gradient] = [(); 2].map(|()| gpu.alloc_zeros::<bf16>(rows * classes).unwrap());
        run((&input).into(), (&mut gradient).into());
        gpu.clone_dtoh(&gradient.slice(last_row)).unwrap()
    } else {
        let [input, mut gradient] = [(); 2].map(|()| bytemuck::zeroed_vec::<bf16>(rows * classes));
        run((&input).into(), (&mut gradient).into());
        gradient[last_row].to_vec()
    };
    assert_close(&loss.values(), &vec![11.783502; rows]);
    assert_eq!([last_row[7], last_row[classes - 1]].map(f64::from), [-1.0, 2f64.powi(-17)]);
}

//! Problems at the sizes for which accuracy is stated.

use super::{Case, Outputs, Rig, assert_close, assert_matches};
use losshead::ctc::{self, Batch, Options};
use losshead::{DType, Reduction, View, ViewMut};
use serde_json::Value;

/// Logits like a trained model's: each label peaks in one frame, and the blank in the rest.
fn trained(mut case: Case, peak: f64) -> Case {
    let (frames, target) = (case.shape[0], case.targets[0].clone());
    let spacing = frames / target.len();
    for frame in 0..frames {
        let label = target.get(frame / spacing).filter(|_| frame % spacing == 1);
        let row = case.row(frame, 0);
        case.input[row][label.map_or(0, |&label| label as usize)] += peak;
    }
    case
}

pub fn four_thousand_frames_are_exact(rig: &Rig) {
    let cases = [(1000, 32, 1.0), (300, 32, 30.0), (200, 500, 30.0), (10, 8, 1.0), (100, 8, 0.0), (200, 32, 0.01)];
    let cases =
        cases.map(|(labels, classes, spread)| Case::random(labels as u64, [4000, 1, classes], labels).scaled(spread));
    let peaked = [4.0, 12.0, 18.0].map(|peak| trained(Case::random(1, [4000, 1, 32], 200), peak));
    for case in cases.into_iter().chain(peaked) {
        assert_matches(rig, &case);
    }
    assert_matches(rig, &Case::random(0, [4000, 1, 32], 200).scaled(30.0).with_dtype(DType::F64));
}

/// The reference would need gigabytes here, so f64 is held to a formula, and f32 to f64.
pub fn five_thousand_labels_on_twenty_thousand_frames_are_exact(rig: &Rig) {
    let uniform = Case::zeros(20_000, 3, &[&[1, 2].repeat(2500)]);
    // With no repeats, binom(T + L, 2 L) of the C^T paths spell the target.
    let log_paths: f64 = (1..=10_000).map(|k| (f64::from(15_000 + k) / f64::from(k)).ln()).sum();
    let exact = rig.run(&uniform.clone().with_dtype(DType::F64));
    assert!((exact.loss[0] / (20_000.0 * 3f64.ln() - log_paths) - 1.0).abs() < 1e-10);
    uniform.assert_within_bounds(&rig.run(&uniform), &exact);
    for spread in [1.0, 30.0] {
        let mut case = Case::random(0, [20_000, 1, 32], 5000).scaled(spread);
        case.input.iter_mut().for_each(|x| *x = (*x as f32).into());
        case.assert_within_bounds(&rig.run(&case), &rig.run(&case.clone().with_dtype(DType::F64)));
    }
}

/// Each thread has its own stream, and on the CPU its own number of helpers.
pub fn runs_repeat_bit_for_bit_from_many_threads(rig: &Rig) {
    for (shape, labels) in [([300, 13, 30], 140), ([90, 2, 3000], 40)] {
        let mut case = Case::random(8, shape, labels);
        (case.options.reduction, case.storage.on_host[0]) = (Reduction::Mean, true);
        let (expected, shared) = (assert_matches(rig, &case), rig.plan(&case));
        let repeat = |threads: usize| {
            let rig = rig.sibling();
            let mut own = rig.load(&case).unwrap();
            if threads.is_multiple_of(2) {
                own.workspace = super::Buffer::workspace(rig.cudarc.as_ref(), shared.workspace_size());
                own.plan = shared.clone();
            }
            for _ in 0..5 {
                own.fused(&rig.stream).unwrap();
                assert!(own.outputs() == expected, "{threads} threads");
            }
        };
        std::thread::scope(|scope| {
            for threads in 1..=7 {
                scope.spawn(move || {
                    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| repeat(threads))
                });
            }
        });
    }
}

pub fn more_than_two_billion_elements(rig: &Rig) {
    let shape @ [frames, samples, classes] = [1000, 2000, 1100];
    let (elements, ones, lengths) = (frames * samples * classes, vec![1; samples], vec![frames as i32; samples]);
    let options = Options { reduction: Reduction::None, ..Options::default() };
    let run = |input: View, loss: ViewMut, gradient: ViewMut| {
        let (targets, input_lengths) = (View::from(&ones), View::from(&lengths));
        let batch = Batch { input: input.shaped(shape), targets, input_lengths, target_lengths: targets };
        ctc::loss_and_gradient(&batch, options, loss, gradient.shaped(shape), &rig.stream).unwrap();
    };
    let last_frame = elements - samples * classes..;
    let (loss, last_frame) = if let Some(gpu) = &rig.cudarc {
        let [input, mut loss, mut gradient] =
            [elements, samples, elements].map(|len| gpu.alloc_zeros::<f32>(len).unwrap());
        run((&input).into(), (&mut loss).into(), (&mut gradient).into());
        (gpu.clone_dtoh(&loss).unwrap(), gpu.clone_dtoh(&gradient.slice(last_frame)).unwrap())
    } else {
        let [input, mut loss, mut gradient] = [elements, samples, elements].map(|len| vec![0f32; len]);
        run((&input).into(), (&mut loss).into(), (&mut gradient).into());
        (loss, gradient[last_frame].to_vec())
    };
    for (loss, row) in loss.into_iter().zip(last_frame.chunks(classes)) {
        assert_close(&[loss.into(), row[1].into(), row[classes - 1].into()], &[6989.942096, -0.001089, 1.0 / 1100.0]);
    }
}

fn numbers(value: &Value) -> Vec<f64> {
    match value {
        Value::Array(items) => items.iter().flat_map(numbers).collect(),
        Value::String(text) => vec![text.parse().unwrap()],
        _ => vec![value.as_f64().unwrap()],
    }
}

/// Checks the `ctc_*.json` files in the folder that `LOSSHEAD_VECTORS` names.
pub fn outside_vectors_agree(rig: &Rig) {
    let folder = std::env::var("LOSSHEAD_VECTORS").expect("LOSSHEAD_VECTORS names a folder of vectors");
    let files: Vec<_> = glob::glob(&format!("{folder}/ctc_*.json")).unwrap().collect();
    assert!(!files.is_empty());
    for file in files {
        let file: Value = serde_json::from_slice(&std::fs::read(file.unwrap()).unwrap()).unwrap();
        for vector in file["cases"].as_array().unwrap() {
            let integers = |value: &Value| numbers(value).into_iter().map(|number| number as i64).collect::<Vec<_>>();
            let targets: Vec<_> = vector["targets"].as_array().unwrap().iter().map(integers).collect();
            let (logits, results) = (vector["logits"].as_array().unwrap(), &vector["torch_f64"]);
            let mut case = Case::zeros(logits.len(), numbers(&logits[0][0]).len(), &vec![&[][..]; targets.len()]);
            (case.input, case.input_lengths, case.targets) =
                (numbers(&vector["logits"]), integers(&vector["input_lengths"]), targets);
            case.options.blank = integers(&vector["blank"])[0] as usize;
            let gradient = [vector, results]
                .iter()
                .find_map(|owner| owner.get("grad_by_path_enumeration"))
                .unwrap_or(&results["grad"]);
            let expected = Outputs { loss: numbers(&results["loss"]), gradient: numbers(gradient) };
            assert_eq!(expected.gradient.len(), case.input.len());
            for dtype in [DType::F32, DType::F64] {
                let case = case.clone().with_dtype(dtype);
                case.assert_within_bounds(&rig.run(&case), &expected);
            }
        }
    }
}

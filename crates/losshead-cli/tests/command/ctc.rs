//! `losshead ctc` on the example recording.

use super::{assert_fails, json, losshead};
use npyz::WriterBuilder;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use std::fs;
use tempfile::TempDir;

macro_rules! example {
    ($name:literal) => {
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/speech/", $name)
    };
}
const EMISSIONS: &str = example!("emissions.npy");
const VOCABULARY: &str = example!("vocab.json");
const TRANSCRIPT: &str = example!("transcript.txt");
const SHAPE: [usize; 2] = [531, 32];
/// From PyTorch in float64, as `make.py` prints it.
const LOSS: f64 = 55.286_227_996_686_17;

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }
}

fn read_npy<T: npyz::Deserialize>(path: &str) -> Vec<T> {
    npyz::NpyFile::new(&fs::read(path).unwrap()[..]).unwrap().into_vec().unwrap()
}

fn npy<T: npyz::AutoSerialize>(shape: &[u64], order: npyz::Order, values: impl IntoIterator<Item = T>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let options = npyz::WriteOptions::new().default_dtype().shape(shape).order(order);
    let mut writer = options.writer(&mut bytes).begin_nd().unwrap();
    writer.extend(values).unwrap();
    writer.finish().unwrap();
    bytes
}

#[track_caller]
fn assert_scores(arguments: &[&str], tolerance: f64) {
    let loss = json(&[&["ctc"], arguments].concat())["loss"].as_f64().unwrap();
    assert!((loss - LOSS).abs() <= tolerance * LOSS, "{loss} from {arguments:?}");
}

#[test]
fn the_example_gives_the_f64_result_and_names_its_device() {
    assert_scores(&[EMISSIONS, VOCABULARY, TRANSCRIPT], 1e-6);
    assert_scores(&[EMISSIONS, VOCABULARY, TRANSCRIPT, "--dtype", "f64"], 1e-12);
    let report = losshead(&["ctc", EMISSIONS, VOCABULARY, TRANSCRIPT, "--device", "cpu"]).unwrap();
    assert!(report.starts_with("device  cpu") && report.contains("531 frames, 145 labels"), "{report}");
}

#[test]
fn the_gradient_file_holds_the_slope_of_the_loss() {
    let folder = Folder::new();
    let (exact, single) = (folder.path("exact.npy"), folder.path("single.safetensors"));
    assert_scores(&[EMISSIONS, VOCABULARY, TRANSCRIPT, "--dtype", "f64", "--gradient", &exact], 1e-12);
    assert_scores(&[EMISSIONS, VOCABULARY, TRANSCRIPT, "--gradient", &single], 1e-6);
    let (exact, single) = (read_npy::<f64>(&exact), fs::read(single).unwrap());
    let single = SafeTensors::deserialize(&single).unwrap().tensor("gradient").unwrap();
    assert_eq!(single.shape(), SHAPE);
    let single: Vec<f32> = bytemuck::pod_collect_to_vec(single.data());
    assert!(single.iter().zip(&exact).all(|(&single, exact)| (f64::from(single) - exact).abs() <= 1e-5));

    let loss_after = |step: f64| {
        let moved = read_npy::<f32>(EMISSIONS).into_iter().zip(&exact).map(|(x, slope)| f64::from(x) + step * slope);
        let moved = folder.file("moved.npy", npy(&[531, 32], npyz::Order::C, moved));
        json(&["ctc", &moved, VOCABULARY, TRANSCRIPT])["loss"].as_f64().unwrap()
    };
    let slope = (loss_after(1e-4) - loss_after(-1e-4)) / 2e-4;
    assert!((slope / exact.iter().map(|x| x * x).sum::<f64>() - 1.0).abs() < 1e-6);
}

#[test]
fn emissions_as_they_are_saved_give_the_same_loss() {
    let (folder, values) = (Folder::new(), read_npy::<f32>(EMISSIONS));
    let by_column = (0..SHAPE[1]).flat_map(|class| values.iter().skip(class).step_by(SHAPE[1]).copied());
    let tensor = || TensorView::new(Dtype::F32, SHAPE.into(), bytemuck::cast_slice(&values)).unwrap();
    for file in [
        folder.file("fortran.npy", npy(&[531, 32], npyz::Order::Fortran, by_column)),
        folder.file("batched.NPY", npy(&[1, 531, 32], npyz::Order::C, values.iter().copied())),
        folder.file("one.safetensors", safetensors::serialize([("logits", tensor())], None).unwrap()),
    ] {
        assert_scores(&[&file, VOCABULARY, TRANSCRIPT], 1e-6);
    }
    let halves = npy(&[531, 1, 32], npyz::Order::C, values.iter().copied().map(half::f16::from_f32));
    assert_scores(&[&folder.file("half.npy", halves), VOCABULARY, TRANSCRIPT], 1e-3);

    let two = folder.file("two.safetensors", safetensors::serialize([("a", tensor()), ("b", tensor())], None).unwrap());
    assert_fails(&["ctc", &two, VOCABULARY, TRANSCRIPT], r#"["a", "b"]: choose one with --tensor"#);
    assert_scores(&[&two, VOCABULARY, TRANSCRIPT, "--tensor", "b"], 1e-6);
}

#[test]
fn text_as_windows_saves_it_gives_the_same_loss() {
    let folder = Folder::new();
    let [vocabulary, transcript] = [VOCABULARY, TRANSCRIPT]
        .map(|path| format!("\u{feff}{}", fs::read_to_string(path).unwrap().replace('\n', "\r\n")));
    let wide: Vec<_> = transcript.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for transcript in [folder.file("narrow.txt", transcript), folder.file("wide.txt", wide)] {
        assert_scores(&[EMISSIONS, &folder.file("vocab.json", &vocabulary), &transcript], 1e-6);
    }
}

#[test]
fn bad_emissions_are_named_and_leave_the_output_alone() {
    let (folder, whole, values) = (Folder::new(), fs::read(EMISSIONS).unwrap(), read_npy::<f32>(EMISSIONS));
    let reshaped =
        |shape: &[u64]| npy(shape, npyz::Order::C, values[..shape.iter().product::<u64>() as usize].to_vec());
    let output = folder.file("gradient.npy", "earlier");
    for (name, contents, cause) in [
        ("cut.npy", whole[..1000].to_vec(), "needs 67968 bytes, but it has 872"),
        ("empty.npy", Vec::new(), "not a whole .npy file"),
        ("other.safetensors", whole.clone(), "not a whole .safetensors file"),
        ("emissions.pt", whole, "must end in .npy or .safetensors"),
        ("integers.npy", npy(&[1, 32], npyz::Order::C, [0i32; 32]), "expected float16, float32 or float64"),
        ("nan.npy", npy(&[531, 32], npyz::Order::C, vec![f32::NAN; 531 * 32]), "hold NaN"),
        ("huge.npy", npy(&[531, 32], npyz::Order::C, values.iter().map(|x| x * 1e7)), "use --dtype f64"),
        ("transposed.npy", reshaped(&[32, 531]), "531 classes"),
        ("batch.npy", reshaped(&[2, 200, 32]), "for one recording"),
        ("short.npy", reshaped(&[100, 32]), "but the emissions have 100"),
    ] {
        assert_fails(&["ctc", &folder.file(name, contents), VOCABULARY, TRANSCRIPT, "--gradient", &output], cause);
        assert_eq!(fs::read(&output).unwrap(), b"earlier");
    }
}

#[test]
fn other_bad_arguments_are_named() {
    let folder = Folder::new();
    let copy = folder.file("copy.npy", fs::read(EMISSIONS).unwrap());
    assert_fails(&["ctc", &copy, VOCABULARY, TRANSCRIPT, "--gradient", &copy], "would overwrite the emissions");
    assert_fails(&["ctc", EMISSIONS, TRANSCRIPT, VOCABULARY], "is not a JSON object");
    assert_fails(&["ctc", EMISSIONS, VOCABULARY, &folder.path("absent.txt")], "absent.txt");
    assert_fails(&["ctc", EMISSIONS, VOCABULARY, &folder.file("year.txt", "in 1999")], "\"1999\", on line 1");
    assert_fails(&["ctc", EMISSIONS, VOCABULARY, &folder.file("latin.txt", b"caf\xe9")], "save it as UTF-8");
    assert_fails(&["ctc", EMISSIONS, VOCABULARY, TRANSCRIPT, "--blank", "_"], "no token \"_\"");
    // Asking for a GPU never gives the CPU.
    assert!(losshead(&["ctc", EMISSIONS, VOCABULARY, TRANSCRIPT, "--device", "cuda:99"]).is_err());

    let huge = folder.path("huge.txt");
    fs::File::create(&huge).unwrap().set_len(65 << 20).unwrap();
    assert_fails(&["ctc", EMISSIONS, VOCABULARY, &huge], "over the limit of 64 MiB");
}

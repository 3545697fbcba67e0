//! Trains a linear layer with CTC until it reads its transcripts from noisy frames.
//!
//! Each letter has a random "sound" that lasts a few frames, with silence between letters. The
//! layer is never told which frame is which.

use losshead::{Stream, View, ViewMut, ctc};
use rand::prelude::*;
use rand_distr::StandardNormal;

/// Class 0 is the blank.
const ALPHABET: &[u8] = b"_ abcdefghijklmnopqrstuvwxyz";
const TRANSCRIPTS: [&str; 4] = ["hello world", "a loss for speech", "quick brown fox", "jumps over the lazy dog"];
const CLASSES: usize = ALPHABET.len();
const FEATURES: usize = 32;
const LEARNING_RATE: f32 = 0.5;

type Frame = [f32; FEATURES];

fn labels_of(text: &str) -> impl Iterator<Item = i32> {
    text.bytes().filter_map(|letter| ALPHABET.iter().position(|&known| known == letter)).map(|class| class as i32)
}

fn speak(text: &str, sounds: &[Frame], rng: &mut SmallRng) -> Vec<Frame> {
    let classes: Vec<_> =
        labels_of(text).flat_map(|label| [vec![label; rng.random_range(1..4)], vec![0; 2]].concat()).collect();
    let noisy = |class: i32| sounds[class as usize].map(|x| x + 0.2 * rng.sample::<f32, _>(StandardNormal));
    classes.into_iter().map(noisy).collect()
}

/// The likeliest class of each frame, without repeats and blanks.
fn decode(logits: &[f32]) -> String {
    let likeliest = |frame: &[f32]| (0..CLASSES).max_by(|&a, &b| frame[a].total_cmp(&frame[b])).unwrap_or(0);
    let mut path: Vec<_> = logits.chunks(CLASSES).map(likeliest).collect();
    path.dedup();
    path.into_iter().filter(|&class| class != 0).map(|class| char::from(ALPHABET[class])).collect()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut rng = SmallRng::seed_from_u64(0);
    let sounds: Vec<Frame> = (0..CLASSES).map(|_| std::array::from_fn(|_| rng.sample(StandardNormal))).collect();
    let recordings = TRANSCRIPTS.map(|text| speak(text, &sounds, &mut rng));
    let frames = recordings.iter().map(Vec::len).max().unwrap_or(0);
    let padded = |recording: &Vec<Frame>| [recording.clone(), vec![[0.0; FEATURES]; frames - recording.len()]].concat();
    let features: Vec<Frame> = recordings.iter().flat_map(padded).collect();
    let targets: Vec<_> = TRANSCRIPTS.into_iter().flat_map(labels_of).collect();
    let input_lengths = recordings.each_ref().map(|recording| recording.len() as i32);
    let target_lengths = TRANSCRIPTS.map(|text| text.len() as i32);

    // The logits are batch-major. Strides present them as [frames, batch, classes] with no copy.
    let (shape, strides) = ([frames, TRANSCRIPTS.len(), CLASSES], [CLASSES, frames * CLASSES, 1]);
    let mut weights = [[0.0; FEATURES]; CLASSES];
    let (mut loss, mut gradient) = ([0.0f32], vec![0.0f32; features.len() * CLASSES]);
    for step in 0..1000 {
        let project = |frame: &Frame| weights.map(|row: Frame| row.iter().zip(frame).map(|(w, x)| w * x).sum());
        let logits: Vec<f32> = features.iter().flat_map(project).collect();
        let batch = ctc::Batch {
            input: View::from(&logits).strided(shape, strides),
            targets: View::from(&targets),
            input_lengths: View::from(&input_lengths),
            target_lengths: View::from(&target_lengths),
        };
        let gradient_view = ViewMut::from(&mut gradient).strided(shape, strides);
        ctc::loss_and_gradient(
            &batch,
            ctc::Options::default(),
            ViewMut::from(&mut loss),
            gradient_view,
            &Stream::cpu(),
        )?;

        let samples = logits.chunks(frames * CLASSES).zip(&recordings);
        let heard: Vec<_> = samples.map(|(logits, recording)| decode(&logits[..recording.len() * CLASSES])).collect();
        println!("step {step:3}  loss {:7.4}  {heard:?}", loss[0]);
        if heard == TRANSCRIPTS {
            return Ok(());
        }
        for (frame, by_class) in features.iter().zip(gradient.chunks(CLASSES)) {
            for (row, slope) in weights.iter_mut().zip(by_class) {
                row.iter_mut().zip(frame).for_each(|(weight, x)| *weight -= LEARNING_RATE * slope * x);
            }
        }
    }
    Err("the transcripts were not learned".into())
}

//! Trains a linear CTC head with candle until it decodes its transcripts.
//!
//! `cargo run --release -p losshead-candle --example train_ctc`, with `--features cuda` for a GPU.

use candle_core::{D, DType, Device, Result, Tensor, Var};
use losshead_candle::{CtcOptions, ctc_loss};

const WORDS: [&str; 4] = ["hello", "speech", "letters", "align"];
const CLASSES: usize = 27;
const FRAMES_PER_LETTER: usize = 4;

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let spell = |word: &str| word.bytes().map(|letter| u32::from(letter - b'a' + 1)).collect::<Vec<_>>();
    let labels = WORDS.map(spell);
    let lengths = labels.each_ref().map(|word| word.len() as u32);
    let frames = lengths.map(|length| length * FRAMES_PER_LETTER as u32);

    // Each letter sounds for three frames and is followed by one of silence. Noise lies over both.
    let longest = frames.into_iter().max().unwrap_or(0) as usize;
    let mut sounds = vec![0f32; WORDS.len() * longest * CLASSES];
    for (word, sound) in labels.iter().zip(sounds.chunks_mut(longest * CLASSES)) {
        for (frame, features) in sound.chunks_mut(CLASSES).enumerate() {
            let letter = word.get(frame / FRAMES_PER_LETTER).filter(|_| (frame + 1) % FRAMES_PER_LETTER > 0);
            features[letter.map_or(0, |&letter| letter as usize)] = 1.0;
        }
    }
    let sounds = Tensor::from_vec(sounds, (WORDS.len(), longest, CLASSES), &device)?;
    let sounds = (&sounds + sounds.randn_like(0.0, 0.02)?)?;

    let targets = Tensor::new(labels.concat(), &Device::Cpu)?;
    let (input_lengths, target_lengths) = (Tensor::new(&frames, &Device::Cpu)?, Tensor::new(&lengths, &Device::Cpu)?);
    let weight = Var::zeros((CLASSES, CLASSES), DType::F32, &device)?;
    for step in 0..=300 {
        let logits = sounds.broadcast_matmul(&weight)?.transpose(0, 1)?;
        let loss = ctc_loss(&logits, &targets, &input_lengths, &target_lengths, CtcOptions::default())?;
        if let Some(gradient) = loss.backward()?.get(&weight) {
            weight.set(&(weight.as_tensor() - (gradient * 4.0)?)?)?;
        }
        if step % 50 == 0 {
            println!("step {step:3}: loss {:.4}", loss.to_scalar::<f32>()?);
        }
    }

    let paths = sounds.broadcast_matmul(&weight)?.argmax(D::Minus1)?.to_vec2::<u32>()?;
    for ((mut path, word), frames) in paths.into_iter().zip(WORDS).zip(frames) {
        path.truncate(frames as usize);
        path.dedup();
        let heard: String =
            path.iter().filter(|&&class| class > 0).map(|&class| char::from(b'a' + class as u8 - 1)).collect();
        println!("{word} is heard as {heard}");
    }
    Ok(())
}

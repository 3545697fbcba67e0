//! How a call is timed, on either device.

use crate::elements::Elements;
use crate::processor::{Memory, Processor};
use anyhow::Result;
use losshead::DType;
use rayon::prelude::*;
use std::time::Instant;

/// Buffers are rotated until they cover this much, which no GPU's cache holds.
const FOOTPRINT: usize = 128 << 20;
const MOST_COPIES: usize = 128;
const TRIALS: usize = 7;
/// Microseconds that a trial should last.
const TRIAL: f64 = 20_000.0;

/// Microseconds for one call.
pub struct Times {
    pub processor: f64,
    /// On a GPU, the time to queue it.
    pub host: Option<f64>,
}

/// How many sets of buffers to rotate, if each has this many bytes.
pub fn copies(bytes: usize) -> usize {
    FOOTPRINT.div_ceil(bytes).min(MOST_COPIES)
}

pub fn microseconds<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let start = Instant::now();
    (work(), start.elapsed().as_secs_f64() * 1e6)
}

pub fn median(mut trial: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut times = (0..TRIALS).map(|_| trial()).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[TRIALS / 2])
}

/// The median time of a round, where `rounds(n)` does `n` of them and waits for the last.
pub fn per_round(mut rounds: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let mut mean_of = |count: usize| {
        let (result, time) = microseconds(|| rounds(count));
        result.map(|()| time / count as f64)
    };
    mean_of(1)?;
    let count = (TRIAL / mean_of(1)?).ceil().min(1e5) as usize;
    median(|| mean_of(count))
}

/// Times `call(copy)` in a steady loop over the copies.
pub fn steady(_processor: &Processor, copies: usize, call: &mut dyn FnMut(usize) -> Result<()>) -> Result<Times> {
    #[cfg(feature = "cuda")]
    if let Some(gpu) = &_processor.gpu {
        return super::gpu_timing::steady(gpu, copies, call);
    }
    let round = per_round(|rounds| (0..rounds * copies).try_for_each(|turn| call(turn % copies)))?;
    Ok(Times { processor: round / copies as f64, host: None })
}

/// The wall time of `call(copy)` in a loop over the copies, with no graph.
pub fn wall(processor: &Processor, copies: usize, mut call: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let mut turns = (0..copies).cycle();
    per_round(|rounds| {
        turns.by_ref().take(rounds).try_for_each(&mut call).and_then(|()| Ok(processor.stream.check()?))
    })
}

/// The time of one call on an idle processor, until it has finished.
pub fn first_run(processor: &Processor, call: impl FnOnce() -> Result<()>) -> Result<f64> {
    processor.stream.check()?;
    let (result, time) = microseconds(|| call().and_then(|()| Ok(processor.stream.check()?)));
    result.map(|()| time)
}

/// The time of a copy that reads and writes this many bytes in all.
pub fn traffic_time(processor: &Processor, bytes: usize) -> Result<f64> {
    const WORDS_PER_THREAD: usize = 32 << 10;
    // Fresh zeros on the host would all be one page.
    let filled = Elements::from_bytes(DType::U8, &vec![1; 1 << 22]);
    let buffers = || (0..copies(bytes)).map(|_| processor.repeating(&filled, bytes / 2)).collect::<Result<Vec<_>>>();
    let (sources, mut sinks) = (buffers()?, buffers()?);
    let mut copy = |index: usize| {
        match (&sources[index].memory, &mut sinks[index].memory) {
            (Memory::Host(source), Memory::Host(sink)) => {
                let parts = sink.par_chunks_mut(WORDS_PER_THREAD).zip(source.par_chunks(WORDS_PER_THREAD));
                parts.for_each(|(sink, source)| sink.copy_from_slice(source));
            }
            #[cfg(feature = "cuda")]
            (Memory::Gpu { words: source, .. }, Memory::Gpu { words: sink, .. }) => {
                // In a graph, a longer copy can go to an engine that is much slower than a kernel.
                const LONGEST: usize = (256 << 20) / size_of::<u64>();
                for first in (0..source.len()).step_by(LONGEST) {
                    let part = first..source.len().min(first + LONGEST);
                    source.stream().memcpy_dtod(&source.slice(part.clone()), &mut sink.slice_mut(part))?;
                }
            }
            #[cfg(feature = "cuda")]
            _ => unreachable!("one processor made both"),
        }
        Ok(())
    };
    Ok(steady(processor, sources.len(), &mut copy)?.processor)
}

/// On a GPU, the host's time to launch an empty kernel.
pub fn launch_cost(_processor: &Processor) -> Result<Option<f64>> {
    #[cfg(feature = "cuda")]
    if let Some(gpu) = &_processor.gpu {
        return super::gpu_timing::launch_cost(gpu).map(Some);
    }
    Ok(None)
}

//! The CPU back end: each worker aligns whole samples. `docs/align.md` explains the method.

mod walk;

use super::Problem;
use super::plan::Run;
use walk::{ENTERED, Frame, IS_WILD, LEFT_LABEL, MAY_SKIP, Walk};

use crate::cpu::math::{Real, Vector, WIDEST_VECTOR};
use crate::cpu::row::{Row, exponentiate, maximum};
use crate::cpu::workers::{share, threads_for};
use crate::ctc::InputKind;
use crate::ctc::labels::Target;
use crate::workspace::{Region, Regions};
use crate::{DType, Result};
use fearless_simd::{Level, Simd, dispatch};
use num_traits::Float;

#[derive(Clone, Debug)]
pub struct CpuPlan {
    level: Level,
    workers: usize,
    /// Within each worker's part, as [`Scratch`] lists them.
    regions: [Region; 8],
    part_bytes: usize,
}

struct Scratch<'a, F> {
    row: &'a mut [F],
    /// By position. The wildcard has the blank's class.
    classes: &'a mut [u32],
    flags: &'a mut [u8],
    values: &'a mut [F],
    frames: &'a mut [Frame],
    /// The state and the next state; then the state before each segment.
    work: &'a mut [f64],
    checkpoints: &'a mut [f64],
    /// `[frame][position]`, for one segment and the positions that can reach its end.
    notes: &'a mut [u8],
}

impl CpuPlan {
    pub fn new(problem: &Problem, level: Level, limit: usize) -> Result<Self> {
        let (steps, positions, segment, float) =
            (problem.frames + 1, problem.positions(), problem.segment(), size_of::<f64>());
        let mut part = Regions::default();
        let regions = [
            part.add(
                &[(problem.classes.max(positions) * problem.dtype.math().size()).next_multiple_of(WIDEST_VECTOR)],
            )?,
            part.add(&[positions, size_of::<u32>()])?,
            part.add(&[positions])?,
            part.add(&[positions, problem.dtype.math().size()])?,
            part.add(&[steps, size_of::<Frame>()])?,
            part.add(&[4, positions + 1, float])?,
            part.add(&[steps.div_ceil(segment), 2, positions + 1, float])?,
            part.add(&[segment, positions.min(segment + 1)])?,
        ];
        let threads = threads_for((problem.frames * problem.batch).saturating_mul(positions + problem.classes));
        let workers = threads.min(problem.batch).min(limit / part.size()).max(1);
        Regions::default().add(&[workers, part.size()])?;
        Ok(Self { level, workers, regions, part_bytes: part.size() })
    }

    pub fn workspace_size(&self) -> usize {
        self.workers * self.part_bytes
    }

    /// # Safety
    ///
    /// `run` must be bound on the host to `problem`, with its labels checked.
    pub unsafe fn run(&self, problem: &Problem, run: &Run) {
        let targets: Vec<_> = run.labels.each_target(&problem.lattice()).collect();
        share(problem.batch, self.workers, 1, |worker, samples| {
            for &target in &targets[samples] {
                let part = run.workspace + worker * self.part_bytes;
                // SAFETY: each sample and part has one worker.
                dispatch!(self.level, simd => unsafe {
                    if problem.dtype == DType::F64 {
                        solve::<_, f64>(simd, problem, run, target, self.scratch(part))
                    } else {
                        solve::<_, f32>(simd, problem, run, target, self.scratch(part))
                    }
                });
            }
        });
    }

    unsafe fn scratch<'a, F>(&self, part: usize) -> Scratch<'a, F> {
        let [row, classes, flags, values, frames, work, checkpoints, notes] = self.regions;
        // SAFETY: the regions are disjoint, and the part is the caller's.
        unsafe {
            Scratch {
                row: row.slice(part),
                classes: classes.slice(part),
                flags: flags.slice(part),
                values: values.slice(part),
                frames: frames.slice(part),
                work: work.slice(part),
                checkpoints: checkpoints.slice(part),
                notes: notes.slice(part),
            }
        }
    }
}

#[inline(always)]
unsafe fn solve<S: Simd, F: Real>(simd: S, problem: &Problem, run: &Run, target: Target, scratch: Scratch<F>) {
    let (lattice, options, sample, last) = (problem.lattice(), problem.options, target.sample, target.length);
    // SAFETY: the lengths and both outputs were bound on the host, and this sample's are ours.
    let (frames, write) = unsafe {
        (run.labels.input_lengths.integer(sample, 0) as usize, |frame, label: i64, score: f64| {
            run.path.write_integer(sample, frame, label);
            run.scores.starting_at([sample, frame, 0]).element::<F>(0).write(F::of(score));
        })
    };
    if run.labels.frames_needed(&lattice, target) > frames {
        return (0..problem.frames).for_each(|frame| write(frame, options.blank as i64, f64::NEG_INFINITY));
    }
    (frames..problem.frames).for_each(|frame| write(frame, options.blank as i64, 0.0));

    let Scratch { row, classes, flags, values, frames: summaries, work, checkpoints, notes } = scratch;
    let mut before = None;
    for (position, label) in run.labels.labels_of(&lattice, target).chain([options.blank as i64]).enumerate() {
        let is_wild = label as u64 >= problem.classes as u64;
        classes[position] = if is_wild { options.blank as u32 } else { label as u32 };
        flags[position] = u8::from(is_wild) * IS_WILD + u8::from(before.replace(label) != Some(label)) * MAY_SKIP;
    }
    for (frame, summary) in summaries[..frames].iter_mut().enumerate() {
        // SAFETY: this is one of the sample's frames.
        *summary = unsafe {
            summarize::<S, F::Native<S>>(simd, problem, Row::of(&run.input, frame, sample), &classes[..=last], row)
        };
    }

    let (width, steps, segment) = (2 * (last + 2), frames + 1, problem.segment());
    let (state, spare) = work[..2 * width].split_at_mut(width);
    let (classes, flags, summaries) = (&classes[..=last], &flags[..=last], &summaries[..frames]);
    let (input, row) = (&run.input, &mut row[..problem.classes]);
    let mut walk = Walk { input, sample, frames: summaries, classes, flags, state, spare, row, values };
    let steps_of = |index: usize| index * segment..steps.min((index + 1) * segment);
    walk.state.fill(f64::NEG_INFINITY);
    walk.state[0] = 0.0;
    let segments = steps.div_ceil(segment);
    for index in 0..segments {
        checkpoints[index * width..][..width].copy_from_slice(walk.state);
        if index + 1 < segments {
            // SAFETY: the frames and classes are the sample's.
            unsafe { walk.advance::<false>(steps_of(index), last, steps, &mut []) };
        }
    }

    let (mut position, mut is_label) = (last, false);
    for index in (0..segments).rev() {
        let steps = steps_of(index);
        let first = position.saturating_sub(steps.len());
        let reach = position + 1 - first;
        walk.state.copy_from_slice(&checkpoints[index * width..][..width]);
        // SAFETY: as above.
        unsafe { walk.advance::<true>(steps.clone(), position, steps.end, notes) };
        for step in steps.clone().rev() {
            if step < frames {
                let (at, Frame { top, log_sum }) = (if is_label { position } else { last }, summaries[step]);
                let (label, value) = match options.wildcard.filter(|_| flags[at] & IS_WILD != 0) {
                    Some(wildcard) => (wildcard.into(), if top == f64::INFINITY { -top } else { top }),
                    // SAFETY: as above.
                    None => (classes[at].into(), unsafe { walk.value(step, at) }.widened()),
                };
                write(step, label, if options.input_kind == InputKind::Logits { value - top } else { value } - log_sum);
            }
            let note = notes[(step - steps.start) * reach + position - first];
            if !is_label || note & ENTERED != 0 {
                is_label = note & LEFT_LABEL != 0 && (!is_label || flags[position] & MAY_SKIP != 0);
                position -= usize::from(is_label);
            }
        }
    }
}

#[inline(always)]
unsafe fn summarize<S: Simd, V: Vector<S>>(
    simd: S,
    problem: &Problem,
    input: Row,
    spelled: &[u32],
    row: &mut [V::Element],
) -> Frame {
    let count = if problem.reads_every_class() { problem.classes } else { spelled.len() };
    let row = &mut row[..count.next_multiple_of(V::LEN)];
    V::of(simd, f64::NEG_INFINITY).store(row, row.len() / V::LEN - 1);
    // SAFETY: the input has those classes.
    unsafe {
        if problem.reads_every_class() {
            input.read(&mut row[..count]);
        } else {
            input.gather(spelled.iter().map(|&class| class as usize), row);
        }
    }
    let (mut top, mut is_clean) = (maximum::<S, V>(simd, row), true);
    for x in &*row {
        is_clean &= x.widened() < f64::INFINITY;
    }
    if !is_clean {
        top = row.iter().copied().fold(Float::min_value(), Float::max);
    }
    let log_sum = match problem.options.input_kind {
        _ if !is_clean => f64::NAN,
        InputKind::Logits => exponentiate::<S, V>(simd, row, top).max(1.0).ln(),
        _ => 0.0,
    };
    Frame { top: if top > Float::min_value() { top.widened() } else { f64::INFINITY }, log_sum }
}

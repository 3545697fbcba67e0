//! The CPU back end: each worker aligns whole samples. `docs/align.md` explains the method.

use super::Problem;
use super::plan::Run;
use super::problem::{EXTREME, WILDCARD_PENALTY};
use crate::cpu::math::{Real, Vector, WIDEST_VECTOR};
use crate::cpu::row::{Row, exponentiate, maximum};
use crate::cpu::workers::{share, threads_for};
use crate::ctc::InputKind;
use crate::ctc::labels::Target;
use crate::workspace::{Region, Regions};
use crate::{DType, Result};
use fearless_simd::{Level, Simd, dispatch};
use std::ops::Range;

/// Bits of a position's note: its blank came from the label before, and its label from somewhere else.
const LEFT_LABEL: u8 = 1;
const ENTERED: u8 = 2;

#[derive(Clone, Debug)]
pub struct CpuPlan {
    level: Level,
    workers: usize,
    /// Within each worker's part, as [`Scratch`] lists them.
    regions: [Region; 9],
    part_bytes: usize,
}

struct Scratch<'a, F> {
    row: &'a mut [F],
    /// By position, the class, which for the wildcard is the number of classes. Then its column, and 1 if it may follow the
    /// label before directly.
    classes: &'a mut [u32],
    columns: &'a mut [u32],
    may_skip: &'a mut [u8],
    /// `[frame][column]`, and for each frame what its scores are relative to.
    emissions: &'a mut [f64],
    normalizers: &'a mut [f64],
    /// The state, the next state and one frame's gathered emissions; then the state before each segment.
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
            part.add(&[(problem.classes * problem.dtype.math().size()).next_multiple_of(WIDEST_VECTOR)])?,
            part.add(&[positions, size_of::<u32>()])?,
            part.add(&[positions, size_of::<u32>()])?,
            part.add(&[positions])?,
            part.add(&[steps, problem.columns(), float])?,
            part.add(&[steps, float])?,
            part.add(&[5, positions + 1, float])?,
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
        let [row, classes, columns, may_skip, emissions, normalizers, work, checkpoints, notes] = self.regions;
        // SAFETY: the regions are disjoint, and the part is the caller's.
        unsafe {
            Scratch {
                row: row.slice(part),
                classes: classes.slice(part),
                columns: columns.slice(part),
                may_skip: may_skip.slice(part),
                emissions: emissions.slice(part),
                normalizers: normalizers.slice(part),
                work: work.slice(part),
                checkpoints: checkpoints.slice(part),
                notes: notes.slice(part),
            }
        }
    }
}

#[inline(always)]
unsafe fn solve<S: Simd, F: Real>(simd: S, problem: &Problem, run: &Run, target: Target, mut scratch: Scratch<F>) {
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

    let labels = run.labels.labels_of(&lattice, target).chain([options.blank as i64]);
    for (position, label) in labels.enumerate() {
        let class = (label as u64).min(problem.classes as u64) as u32;
        scratch.classes[position] = class;
        scratch.columns[position] = if problem.by_class() { class } else { position as u32 };
        scratch.may_skip[position] = (class != scratch.classes[position.max(1) - 1]).into();
    }
    // SAFETY: these are the sample's frames.
    unsafe { emit::<S, F::Native<S>>(simd, problem, run, sample, frames, last, &mut scratch) };

    let Scratch { classes, columns, may_skip, emissions, normalizers, work, checkpoints, notes, .. } = scratch;
    let (width, steps, segment, pitch) = (2 * (last + 2), frames + 1, problem.segment(), problem.columns());
    let (state, work) = work.split_at_mut(width);
    let (spare, gathered) = work.split_at_mut(width);
    let mut walk =
        Walk { emissions, pitch, columns: &columns[..=last], may_skip: &may_skip[..=last], state, spare, gathered };
    let steps_of = |index: usize| index * segment..steps.min((index + 1) * segment);
    walk.state.fill(f64::NEG_INFINITY);
    walk.state[0] = 0.0;
    let segments = steps.div_ceil(segment);
    for index in 0..segments {
        checkpoints[index * width..][..width].copy_from_slice(walk.state);
        if index + 1 < segments {
            walk.advance::<false>(steps_of(index), last, steps, &mut []);
        }
    }

    let (mut position, mut is_label) = (last, false);
    for index in (0..segments).rev() {
        let steps = steps_of(index);
        let first = position.saturating_sub(steps.len());
        let reach = position + 1 - first;
        walk.state.copy_from_slice(&checkpoints[index * width..][..width]);
        walk.advance::<true>(steps.clone(), position, steps.end, notes);
        for step in steps.clone().rev() {
            if step < frames {
                let at = if is_label { position } else { last };
                let (is_wild, emission) =
                    (classes[at] as usize == problem.classes, emissions[step * pitch + columns[at] as usize]);
                let score = if emission <= -EXTREME {
                    f64::NEG_INFINITY
                } else {
                    emission + f64::from(is_wild) * WILDCARD_PENALTY
                };
                let label = options.wildcard.filter(|_| is_wild).map_or(classes[at].into(), i64::from);
                write(step, label, score - normalizers[step]);
            }
            let note = notes[(step - steps.start) * reach + position - first];
            if !is_label || note & ENTERED != 0 {
                is_label = note & LEFT_LABEL != 0 && (!is_label || may_skip[position] != 0);
                position -= usize::from(is_label);
            }
        }
    }
}

/// Fills the emissions. One more frame has only the blank, which gathers both ends of the lattice in the last.
#[inline(always)]
unsafe fn emit<S: Simd, V: Vector<S>>(
    simd: S,
    problem: &Problem,
    run: &Run,
    sample: usize,
    frames: usize,
    last: usize,
    scratch: &mut Scratch<V::Element>,
) {
    let (classes, pitch) = (problem.classes, problem.columns());
    let row = &mut scratch.row[..classes.next_multiple_of(V::LEN)];
    let bounded = |x: f64| f64::min(x.max(-EXTREME), EXTREME);
    for (frame, emissions) in scratch.emissions.chunks_exact_mut(pitch).take(frames).enumerate() {
        V::of(simd, f64::NEG_INFINITY).store(row, row.len() / V::LEN - 1);
        // SAFETY: the row has `classes` elements.
        unsafe { Row::of(&run.input, frame, sample).read(&mut row[..classes]) };
        let (mut top, mut is_clean) = (maximum::<S, V>(simd, row), true);
        for x in &*row {
            is_clean &= x.widened() < f64::INFINITY;
        }
        if !is_clean {
            top = row.iter().copied().fold(num_traits::Float::min_value(), num_traits::Float::max);
        }
        let wildcard = bounded(top.widened() - WILDCARD_PENALTY);
        if problem.by_class() {
            emissions.iter_mut().zip(&row[..classes]).for_each(|(emission, x)| *emission = bounded(x.widened()));
            emissions[classes] = wildcard;
        } else {
            for (emission, &class) in emissions.iter_mut().zip(&scratch.classes[..=last]) {
                *emission = row[..classes].get(class as usize).map_or(wildcard, |x| bounded(x.widened()));
            }
        }
        scratch.normalizers[frame] = match problem.options.input_kind {
            _ if !is_clean => f64::NAN,
            InputKind::Logits => top.widened() + exponentiate::<S, V>(simd, row, top).max(1.0).ln(),
            _ => 0.0,
        };
    }
    let closing = &mut scratch.emissions[frames * pitch..][..pitch];
    closing.fill(f64::NEG_INFINITY);
    closing[scratch.columns[last] as usize] = 0.0;
}

/// The best score of a path into each state. A state holds the blanks and a spare, then -infinity and the labels.
struct Walk<'a> {
    emissions: &'a [f64],
    pitch: usize,
    columns: &'a [u32],
    may_skip: &'a [u8],
    state: &'a mut [f64],
    spare: &'a mut [f64],
    gathered: &'a mut [f64],
}

impl Walk<'_> {
    /// Takes the state through `steps`, but only where it can reach position `goal` by step `end`.
    #[inline(always)]
    fn advance<const NOTES: bool>(&mut self, steps: Range<usize>, goal: usize, end: usize, notes: &mut [u8]) {
        let (half, origin) = (self.columns.len() + 1, goal.saturating_sub(steps.len()));
        assert!(self.columns.iter().all(|&column| (column as usize) < self.pitch));
        self.spare.fill(f64::NEG_INFINITY);
        for step in steps.clone() {
            // A path moves at most one position in a frame.
            let (first, stop) = (goal.saturating_sub(end - step), goal.min(step) + 1);
            let (count, emissions) = (stop.saturating_sub(first), &self.emissions[step * self.pitch..][..self.pitch]);
            let (of_blank, of_labels) = (emissions[self.columns[half - 2] as usize], &mut self.gathered[..count]);
            for (emission, &column) in of_labels.iter_mut().zip(&self.columns[first..]) {
                // SAFETY: the columns were checked against the pitch above.
                *emission = unsafe { *emissions.get_unchecked(column as usize) };
            }
            let (blanks, befores, labels) = (
                &self.state[first..][..count],
                &self.state[half + first..][..count],
                &self.state[half + first + 1..][..count],
            );
            let (new_blanks, new_labels) = self.spare.split_at_mut(half);
            let (new_blanks, new_labels, may_skip) = (
                &mut new_blanks[first..][..count],
                &mut new_labels[first + 1..][..count],
                &self.may_skip[first..][..count],
            );
            let notes = if NOTES {
                &mut notes[(step - steps.start) * (goal + 1 - origin) + first - origin..][..count]
            } else {
                &mut []
            };
            for at in 0..count {
                let left_label = befores[at] > blanks[at];
                let into_blank = if left_label { befores[at] } else { blanks[at] };
                let coming = if may_skip[at] != 0 { into_blank } else { blanks[at] };
                let entered = coming > labels[at];
                new_blanks[at] = into_blank + of_blank;
                new_labels[at] = if entered { coming } else { labels[at] } + of_labels[at];
                if NOTES {
                    notes[at] = u8::from(left_label) * LEFT_LABEL + u8::from(entered) * ENTERED;
                }
            }
            std::mem::swap(&mut self.state, &mut self.spare);
        }
    }
}

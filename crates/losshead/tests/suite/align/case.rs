//! How a CTC case is aligned, and what that should give.

use super::ctc::Case;
use super::{Buffer, Rig, rounded};
use losshead::align::{Options, Plan, Problem};
use losshead::ctc::{Batch, InputKind};
use losshead::{DType, Result};

pub const WILDCARD: i64 = -7;

/// `[batch, frames]` each.
#[derive(Debug)]
pub struct Alignment {
    pub path: Vec<i64>,
    pub scores: Vec<f64>,
    pub workspace_size: usize,
}

/// Faults on a GPU are left for the stream's check.
pub fn run(rig: &Rig, case: &Case, skip_too_long: bool) -> Result<Alignment> {
    let (gpu, shape @ [frames, batch, _], storage) = (rig.cudarc.as_ref(), case.shape, case.storage);
    let is_real = |at: usize| ((at / shape[2] / batch) as i64) < case.input_lengths[at / shape[2] % batch];
    let values = case.input.iter().enumerate().map(|(at, &x)| if is_real(at) { x } else { f64::NAN });
    let input = Buffer::floats(gpu, case.dtype, &storage.input.spread(shape, values, f64::NAN));
    let width = case.targets.iter().map(Vec::len).max().unwrap_or(0);
    let padded =
        |target: &Vec<i64>| target.iter().copied().chain(std::iter::repeat(-1)).take(width).collect::<Vec<_>>();
    let targets =
        if storage.concatenated { case.targets.concat() } else { case.targets.iter().flat_map(padded).collect() };
    let integers = [targets, case.input_lengths.clone(), case.targets.iter().map(|it| it.len() as i64).collect()];
    let buffers: [_; 3] = std::array::from_fn(|at| {
        Buffer::integers(gpu.filter(|_| !storage.on_host[at]), storage.narrow_integers[at], &integers[at])
    });
    let ([targets, input_lengths, target_lengths], (first, strides, _)) =
        (buffers.each_ref().map(|it| it.view(0)), storage.input.place(shape));
    let targets = if storage.concatenated { targets } else { targets.shaped([batch, width]) };
    let tensors = Batch { input: input.view(first).strided(shape, strides), targets, input_lengths, target_lengths };

    let options = Options {
        input_kind: case.options.input_kind,
        blank: case.options.blank,
        wildcard: case.targets.concat().contains(&WILDCARD).then_some(WILDCARD as i32),
        skip_too_long,
    };
    let plan = Plan::new(Problem::of(&tensors, options)?, rig.stream.device(), rig.preference)?;
    let mut path = Buffer::integers(gpu, storage.narrow_integers[0], &vec![80; batch * frames]);
    let (mut scores, mut workspace) = (
        Buffer::floats(gpu, case.dtype.math(), &vec![80.0; batch * frames]),
        Buffer::workspace(gpu, plan.workspace_size()),
    );
    plan.run(
        &tensors,
        path.view_mut(0).shaped([batch, frames]),
        scores.view_mut(0).shaped([batch, frames]),
        workspace.view_mut(1),
        &rig.stream,
    )?;
    Ok(Alignment {
        path: path.values().into_iter().map(|label| label as i64).collect(),
        scores: scores.values(),
        workspace_size: plan.workspace_size(),
    })
}

/// Viterbi over every state, in f64. Among equals a path stays, or else comes from the nearer state; it ends on the blank.
fn best_path(rows: &[Vec<f64>], target: &[i64], blank: i64) -> Option<Vec<i64>> {
    let states: Vec<_> = target.iter().flat_map(|&label| [blank, label]).chain([blank]).collect();
    let mut best: Vec<_> = (0..states.len()).map(|state| if state == 0 { 0.0 } else { f64::NEG_INFINITY }).collect();
    let mut steps = Vec::new();
    for row in rows {
        // Distances from the top keep the tie between two frames that a wildcard could take, which rounding would break.
        let top = row.iter().copied().fold(f64::MIN, f64::max);
        let score = |state: usize| row.get(states[state] as usize).map_or(-1.0 / 64.0, |x| x - top);
        let step = |state: usize| {
            let most = if state >= 2 && states[state] != states[state - 2] { 2 } else { state.min(1) };
            (1..=most).fold(0, |chosen, back| if best[state - back] > best[state - chosen] { back } else { chosen })
                as u8
        };
        let backs: Vec<_> = (0..states.len()).map(step).collect();
        best = (0..states.len()).map(|state| best[state - usize::from(backs[state])] + score(state)).collect();
        steps.push(backs);
    }
    let last = states.len() - 1;
    let mut state = if last > 0 && best[last - 1] > best[last] { last - 1 } else { last };
    (best[state] > f64::NEG_INFINITY).then(|| {
        let mut path = vec![0; rows.len()];
        for (label, backs) in path.iter_mut().zip(&steps).rev() {
            *label = states[state];
            state -= usize::from(backs[state]);
        }
        path
    })
}

/// The path must be the reference's own. A target that is too long is skipped.
#[track_caller]
pub fn assert_matches(rig: &Rig, case: &Case) -> Alignment {
    let found = run(rig, case, true).unwrap_or_else(|error| panic!("{error}: {case:?}"));
    rig.stream.check().unwrap();
    let (frames, blank) = (case.shape[0], case.options.blank as i64);
    for (sample, target) in case.targets.iter().enumerate() {
        let row = |frame| case.input[case.row(frame, sample)].iter().map(|&x| rounded(case.dtype, x)).collect();
        let rows: Vec<Vec<_>> = (0..case.input_lengths[sample] as usize).map(row).collect();
        let (expected, (path, scores)) =
            (best_path(&rows, target, blank), (&found.path[sample * frames..], &found.scores[sample * frames..]));
        for frame in 0..frames {
            let (label, score) = match expected.as_ref().map(|path| path.get(frame)) {
                None => (blank, f64::NEG_INFINITY),
                Some(None) => (blank, 0.0),
                Some(Some(&label)) => {
                    let top = rows[frame].iter().copied().fold(f64::MIN, f64::max);
                    let normalizer = top + rows[frame].iter().map(|x| (x - top).exp()).sum::<f64>().ln();
                    let normalizer = if case.options.input_kind == InputKind::Logits { normalizer } else { 0.0 };
                    (label, rows[frame].get(label as usize).unwrap_or(&top) - normalizer)
                }
            };
            let bound = if case.dtype == DType::F64 { 1e-14 } else { 1e-6 } * score.abs().max(1.0);
            let agrees = path[frame] == label
                && (scores[frame] == score || (score.is_finite() && (scores[frame] - score).abs() <= bound));
            assert!(
                agrees,
                "sample {sample}, frame {frame}: {} at {}, expected {label} at {score}: {case:?}",
                path[frame], scores[frame]
            );
        }
    }
    found
}

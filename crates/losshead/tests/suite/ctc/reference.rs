//! CTC as the paper defines it, in f64 and log space.

use losshead::ctc::{InputKind, Options};

fn log_sum(terms: impl Iterator<Item = f64> + Clone) -> f64 {
    let top = terms.clone().fold(f64::NEG_INFINITY, f64::max);
    if top == f64::NEG_INFINITY { top } else { top + terms.map(|term| (term - top).exp()).sum::<f64>().ln() }
}

/// ln of the weight of all paths that reach each state at each frame, before that frame's emission.
/// One more row follows the last frame. Each row has its own offset, which is added to `offset`.
fn arrivals(scores: &[Vec<f64>], states: &[usize], offset: &mut f64) -> Vec<Vec<f64>> {
    let mut rows =
        vec![(0..states.len()).map(|state| if state < 2 { 0.0 } else { f64::NEG_INFINITY }).collect::<Vec<_>>()];
    for frame in scores {
        let emitted: Vec<_> =
            rows.last().unwrap().iter().zip(states).map(|(weight, &class)| weight + frame[class]).collect();
        let top = emitted.iter().copied().fold(f64::MIN, f64::max);
        *offset += top;
        let arrive = |state: usize| {
            let may_skip = state >= 2 && states[state] != states[state - 2];
            let first = state.saturating_sub(1 + usize::from(may_skip));
            log_sum(emitted[first..=state].iter().map(|weight| weight - top))
        };
        rows.push((0..states.len()).map(arrive).collect());
    }
    rows
}

/// One sample's loss, and its gradient by frame and class.
pub fn ctc(input: &[Vec<f64>], target: &[i64], options: Options) -> (f64, Vec<Vec<f64>>) {
    let mut scores = input.to_vec();
    if options.input_kind == InputKind::Logits {
        for frame in &mut scores {
            let top = frame.iter().copied().fold(f64::MIN, f64::max);
            let log_total = log_sum(frame.iter().map(|x| x - top)).max(0.0);
            frame.iter_mut().for_each(|x| *x = (*x - top) - log_total);
        }
    }
    let states: Vec<_> =
        target.iter().flat_map(|&label| [options.blank, label as usize]).chain([options.blank]).collect();
    let mut log_total = 0.0;
    let alpha = arrivals(&scores, &states, &mut log_total);
    log_total += alpha[scores.len()][states.len() - 1];
    if log_total == f64::NEG_INFINITY || target.len() > scores.len() {
        let zeros = input.iter().map(|frame| vec![0.0; frame.len()]).collect();
        return (if options.zero_infinity { 0.0 } else { f64::INFINITY }, zeros);
    }

    let backwards: (Vec<_>, Vec<_>) = (scores.iter().rev().cloned().collect(), states.iter().rev().copied().collect());
    let beta = arrivals(&backwards.0, &backwards.1, &mut 0.0);
    let gradient_of = |(t, frame): (usize, &Vec<f64>)| {
        let after = beta[scores.len() - 1 - t].iter().rev();
        let through: Vec<_> =
            alpha[t].iter().zip(after).zip(&states).map(|((a, b), &class)| a + frame[class] + b).collect();
        let all = log_sum(through.iter().copied());
        let own = |x: &f64| if options.input_kind == InputKind::Scores { 0.0 } else { x.exp() };
        let mut gradient: Vec<_> = frame.iter().map(own).collect();
        through.iter().zip(&states).for_each(|(weight, &class)| gradient[class] -= (weight - all).exp());
        gradient
    };
    (-log_total, scores.iter().enumerate().map(gradient_of).collect())
}

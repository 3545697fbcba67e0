//! What a race found, and who won it.

use crate::Sku;

/// A candidate must take at most this share of the default's time. Less of a lead could be noise.
const CLEAR_LEAD: f64 = 0.97;

/// The report of a race.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Race {
    /// The default comes first.
    pub entries: Vec<Entry>,
    /// Its place among the entries.
    pub winner: usize,
    /// Whether the winner reached [`super::file`]. If not, only this process knows it.
    pub is_saved: bool,
}

/// One candidate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// What the file calls it.
    pub name: String,
    /// The code that it runs, if it could be planned.
    pub sku: Option<Sku>,
    /// The GPU's time for one run; for a loss, with its gradient.
    pub microseconds: Option<f64>,
    /// Its greatest difference from the default, as a share of the default's greatest output.
    pub error: Option<f64>,
    /// Whether it may win.
    pub standing: Standing,
}

/// Whether a candidate may win, or else why not.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Standing {
    /// It may.
    Running,
    /// The preference does not allow it.
    RuledOut(String),
    /// It could not be planned, failed, or disagreed with the default.
    Dropped(String),
}

impl Race {
    pub(super) fn of(entries: Vec<Entry>) -> Self {
        let time = |index: usize| entries[index].microseconds.filter(|_| entries[index].standing == Standing::Running);
        let bar = time(0).map_or(f64::INFINITY, |default| CLEAR_LEAD * default);
        let leaders = (1..entries.len()).filter_map(|index| Some((index, time(index).filter(|&time| time <= bar)?)));
        let winner = leaders.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(index, _)| index);
        Self { entries, winner, is_saved: false }
    }
}

/// As [`Entry::error`]. It is infinite if a NaN or an infinity is not matched. The greatest output
/// counts as at least `least_normal`, below which rounding is no longer relative.
pub fn disagreement(found: &[f64], expected: &[f64], least_normal: f64) -> f64 {
    let greatest =
        expected.iter().filter(|value| value.is_finite()).fold(least_normal, |top, value| top.max(value.abs()));
    let distance = |(found, expected): (&f64, &f64)| match (found - expected).abs() {
        _ if found == expected || (found.is_nan() && expected.is_nan()) => 0.0,
        distance if distance.is_nan() => f64::INFINITY,
        distance => distance,
    };
    found.iter().zip(expected).map(distance).fold(0.0, f64::max) / greatest
}

#[cfg(test)]
mod tests {
    use super::*;

    fn winner(field: &[(f64, Standing)]) -> usize {
        let entry = |(time, standing): &(f64, Standing)| Entry {
            name: String::new(),
            sku: None,
            microseconds: Some(*time),
            error: None,
            standing: standing.clone(),
        };
        Race::of(field.iter().map(entry).collect()).winner
    }

    #[test]
    fn only_a_clear_and_admitted_lead_beats_the_default() {
        use Standing::{Dropped, RuledOut, Running};
        assert_eq!(winner(&[(100.0, Running), (98.0, Running), (120.0, Running)]), 0);
        assert_eq!(winner(&[(100.0, Running), (96.0, Running), (90.0, Running), (95.0, Running)]), 2);
        assert_eq!(winner(&[(100.0, Running), (1.0, RuledOut(String::new())), (2.0, Dropped(String::new()))]), 0);
    }

    #[test]
    fn a_nan_never_passes_for_agreement() {
        let (nan, infinity) = (f64::NAN, f64::INFINITY);
        assert_eq!(disagreement(&[nan, infinity, 3.0, -4.0], &[nan, infinity, 2.0, -4.0], 0.1), 0.25);
        assert_eq!(disagreement(&[1.0], &[0.0], 8.0), 0.125);
        for (found, expected) in [(nan, 1.0), (1.0, nan), (infinity, 1.0), (-infinity, infinity)] {
            assert_eq!(disagreement(&[1.0, found], &[1.0, expected], 0.1), infinity);
        }
    }
}

//! Reads and checks the labels and lengths that are on the host.

use super::{Problem, Targets};
use crate::tensor::{Tensor, Wanted};
use crate::{Device, Error, Fault, Operation, Result, Stream, View};

/// The three integer arguments, bound to the shapes of a problem.
#[derive(Clone, Copy, Debug)]
pub struct Labels {
    pub targets: Tensor,
    pub input_lengths: Tensor,
    pub target_lengths: Tensor,
}

/// Where one sample's labels are.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub sample: usize,
    /// Labels of earlier samples.
    pub start: usize,
    pub length: usize,
}

/// The greatest target length, if the lengths are on the host.
pub fn longest_on_host(lengths: View, batch: usize) -> Result<Option<usize>> {
    if lengths.device() != Device::Cpu {
        return Ok(None);
    }
    let host = Stream::cpu();
    let lengths = lengths.bind(Wanted::integers("target_lengths", &[batch]), &host)?;
    // SAFETY: they were just bound as `batch` integers on the host.
    let longest = (0..batch).map(|sample| unsafe { lengths.tensor.integer(sample, 0) }).max();
    Ok(Some(longest.unwrap_or(0).max(0) as usize))
}

fn fault(operation: Operation, sample: usize, fault: Fault, value: i64, limit: usize) -> Error {
    Error::InvalidSample { operation, sample, fault, value, limit: limit as i64 }
}

impl Labels {
    /// Checks all that the host can see. A kernel checks the rest.
    pub fn check(&self, problem: &Problem, operation: Operation, wildcard: Option<i64>) -> Result {
        let lengths = [
            (self.input_lengths, Fault::InputLength, problem.frames),
            (self.target_lengths, Fault::TargetLength, problem.targets.longest()),
        ];
        for (lengths, kind, limit) in lengths.into_iter().filter(|(lengths, ..)| lengths.on_host) {
            for sample in 0..problem.batch {
                // SAFETY: they are on the host, and were bound as `batch` integers.
                let length = unsafe { lengths.integer(sample, 0) };
                if length as u64 > limit as u64 {
                    return Err(fault(operation, sample, kind, length, limit));
                }
            }
        }
        if let (Targets::Concatenated { total, .. }, 0) = (problem.targets, problem.batch)
            && total > 0
        {
            return Err(Error::invalid("targets", format_args!("{total} labels"), "none for an empty batch"));
        }
        if !self.target_lengths.on_host {
            return Ok(());
        }
        if let Targets::Concatenated { total, .. } = problem.targets {
            let sum: usize = self.each_target(problem).map(|target| target.length).sum();
            if sum != total {
                return Err(fault(operation, problem.batch - 1, Fault::LengthSum, sum as i64, total));
            }
        }
        if self.targets.on_host {
            self.each_target(problem).try_for_each(|target| self.check_target(problem, operation, wildcard, target))?;
        }
        Ok(())
    }

    fn check_target(&self, problem: &Problem, operation: Operation, wildcard: Option<i64>, target: Target) -> Result {
        let last_class = problem.classes - 1;
        for label in self.labels_of(problem, target).filter(|&label| Some(label) != wildcard) {
            if label as u64 > last_class as u64 {
                return Err(fault(operation, target.sample, Fault::Label, label, last_class));
            }
            if label == problem.options.blank as i64 {
                return Err(fault(operation, target.sample, Fault::BlankLabel, label, last_class));
            }
        }
        Ok(())
    }

    /// Refuses a target that is too long for its frames, if the host can see that. It comes after [`Self::check`].
    pub fn check_fit(&self, problem: &Problem, operation: Operation) -> Result {
        if [self.targets, self.input_lengths, self.target_lengths].iter().any(|tensor| !tensor.on_host) {
            return Ok(());
        }
        self.each_target(problem).try_for_each(|target| {
            // SAFETY: they are on the host, and were bound as `batch` integers.
            let frames = unsafe { self.input_lengths.integer(target.sample, 0) } as usize;
            match self.frames_needed(problem, target) {
                needed if needed > frames => {
                    Err(fault(operation, target.sample, Fault::TooLong, needed as i64, frames))
                }
                _ => Ok(()),
            }
        })
    }

    /// One for each label, and a blank between equal ones. It needs what [`Self::labels_of`] does.
    pub fn frames_needed(&self, problem: &Problem, target: Target) -> usize {
        let pairs = self.labels_of(problem, target).zip(self.labels_of(problem, target).skip(1));
        target.length + pairs.filter(|(label, next)| label == next).count()
    }

    /// Needs the target lengths on the host, and checked.
    pub fn each_target(&self, problem: &Problem) -> impl Iterator<Item = Target> {
        assert!(self.target_lengths.on_host);
        (0..problem.batch).scan(0, |end, sample| {
            // SAFETY: they are on the host, and were bound as `batch` integers.
            let length = unsafe { self.target_lengths.integer(sample, 0) } as usize;
            *end += length;
            Some(Target { sample, start: *end - length, length })
        })
    }

    /// Needs the targets on the host, and `target` from [`Self::each_target`].
    pub fn labels_of(&self, problem: &Problem, target: Target) -> impl Iterator<Item = i64> {
        assert!(self.targets.on_host);
        // SAFETY: checked lengths keep each target within its row, or all within the total.
        (0..target.length).map(move |position| unsafe {
            match problem.targets {
                Targets::Padded { .. } => self.targets.integer(target.sample, position),
                Targets::Concatenated { .. } => self.targets.integer(target.start + position, 0),
            }
        })
    }
}

//! Which back end a GPU plan takes, and what the tuner may try in its place.

use super::cuda::{CudaPlan, Knobs};
use super::cudnn::CudnnPlan;
use super::lattice::label_room;
use super::{Batch, Problem, Run, Targets};
use crate::cuda::{Gpu, Queue, cudnn_info};
use crate::loss::{CudaEngine, Engine};
use crate::tune::{Rehearsal, Stock, bucket};
use crate::{Backend, Operation, Precision, PrecisionGuarantee, Preference, Result, View};
use rand::prelude::*;

/// The deterministic algorithm, and the other.
const CUDNN: [&str; 2] = ["cudnn", "cudnn-nondeterministic"];

#[derive(Clone, Debug)]
pub enum GpuPlan {
    Native(CudaPlan),
    /// Unless it was pinned, our kernels take the runs that it cannot.
    Cudnn(Box<CudnnPlan>, Option<CudaPlan>),
}

impl Engine for GpuPlan {
    fn workspace_size(&self, gradient: bool) -> usize {
        match self {
            Self::Native(plan) => plan.workspace_size(gradient),
            Self::Cudnn(plan, spare) => {
                plan.workspace_size(gradient).max(spare.as_ref().map_or(0, |spare| spare.workspace_size(gradient)))
            }
        }
    }

    fn variant(&self) -> String {
        match self {
            Self::Native(plan) => plan.variant(),
            Self::Cudnn(plan, _) => if plan.deterministic { "deterministic" } else { "nondeterministic" }.into(),
        }
    }

    fn backend(&self) -> Backend {
        if matches!(self, Self::Native(_)) { Backend::Native } else { Backend::Cudnn }
    }

    fn guarantee(&self, usual: PrecisionGuarantee) -> PrecisionGuarantee {
        let Self::Cudnn(plan, _) = self else { return usual };
        let (deterministic, bit_stable) = (plan.deterministic, plan.deterministic);
        PrecisionGuarantee { precision: Precision::Reduced, deterministic, bit_stable, ..usual }
    }
}

impl CudaEngine<Problem> for GpuPlan {
    fn new(problem: &Problem, gpu: &Gpu, preference: Preference, candidate: Option<&str>) -> Result<Self> {
        let is_pinned = preference.backend == Some(Backend::Cudnn);
        match candidate.or(is_pinned.then_some(CUDNN[usize::from(!preference.deterministic)])) {
            Some(name) if CUDNN.contains(&name) => {
                preference.admit_backend(Operation::Ctc, Backend::Cudnn)?;
                let plan = CudnnPlan::new(problem, gpu, preference, name == CUDNN[0])?;
                let spare = (!is_pinned).then(|| CudaPlan::new(problem, gpu, Knobs::by_rule(problem)));
                Ok(Self::Cudnn(Box::new(plan), spare.transpose()?))
            }
            name => {
                let named = name.and_then(|name| Knobs::all(problem).find(|knobs| knobs.to_string() == name));
                CudaPlan::new(problem, gpu, named.unwrap_or_else(|| Knobs::by_rule(problem))).map(Self::Native)
            }
        }
    }

    unsafe fn run(&self, problem: &Problem, run: &Run, queue: &Queue) -> Result {
        // SAFETY: the caller's duty is the same.
        unsafe {
            match self {
                Self::Native(plan) => plan.run(problem, run, queue),
                Self::Cudnn(plan, spare) => match (CudnnPlan::admit(problem, run, queue), spare) {
                    (Ok(strides), _) => plan.run(problem, run, strides, queue),
                    (Err(_), Some(spare)) => spare.run(problem, run, queue),
                    (Err(refusal), None) => Err(refusal),
                },
            }
        }
    }
}

impl Rehearsal<Problem> for GpuPlan {
    fn bucket(problem: &Problem, preference: Preference) -> String {
        let [frames, batch, classes, labels] =
            [problem.frames, problem.batch, problem.classes, problem.lattice_labels()].map(bucket);
        let cudnn = (preference.precision == Precision::Reduced).then(|| Some(cudnn_info().ok()?.version)).flatten();
        let cudnn = cudnn.map_or(String::new(), |(major, minor)| format!(" cudnn {major}.{minor}"));
        format!(
            "T={frames} B={batch} C={classes} L={labels} total={} {:?}{cudnn}",
            bucket(label_room(problem)),
            problem.options.input_kind
        )
    }

    fn candidates(problem: &Problem) -> Vec<String> {
        Knobs::all(problem).map(|knobs| knobs.to_string()).chain(CUDNN.map(String::from)).collect()
    }

    /// Every sample has all the frames, and as many labels as can have a path. No label follows itself.
    fn labels(problem: &Problem, rng: &mut SmallRng) -> Vec<Stock> {
        let &Problem { frames, batch, classes, targets, options, .. } = problem;
        let lengths: Vec<_> = match targets {
            Targets::Padded { .. } => vec![problem.longest_with_path(); batch],
            Targets::Concatenated { total, .. } => (0..batch).map(|sample| (total + sample) / batch).collect(),
        };
        let (kinds, mut last) = (classes.max(2) - 1, 0);
        let label = |_| {
            last = (last + rng.random_range(1..kinds.max(2))) % kinds;
            (options.blank + 1 + last) % classes
        };
        let all = [(0..problem.stored_labels()).map(label).collect(), vec![frames; batch], lengths];
        all.map(|integers| Stock::Integers(integers.iter().map(|&integer| integer as i32).collect(), integers.len()))
            .into()
    }

    fn batch<'a>(problem: &Problem, input: View<'a>, labels: &[View<'a>]) -> Batch<'a> {
        let targets = match problem.targets {
            Targets::Padded { width } => labels[0].shaped([problem.batch, width]),
            Targets::Concatenated { .. } => labels[0],
        };
        Batch { input, targets, input_lengths: labels[1], target_lengths: labels[2] }
    }
}

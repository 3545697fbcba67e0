//! The cuDNN back end.
//!
//! cuDNN is given only what it gets right. A sample with an empty target or too few frames goes
//! to it as one label on one frame, and our kernel then puts the true result in its place.

mod kernel;

use super::{InputKind, Problem, Run};
use crate::cuda::cudnn::{CtcCall, Transcripts};
use crate::cuda::kernel::total::{Divisor, Total, TotalKernel};
use crate::cuda::{Function, Gpu, Launch, Queue};
use crate::tensor::{Layout, Tensor};
use crate::workspace::{Region, Regions};
use crate::{DType, Error, Operation, Precision, Preference, Reduction, Result};
use kernel::{Job, NO_PATH, PLANES, Phase, SettleKernel, UNITS};

/// The most labels in a target. cuDNN 9.19 refuses one more, but for the other algorithm in f64 all that is known is
/// that it takes 1,024 and refuses 1,535.
fn most_labels(dtype: DType, deterministic: bool) -> usize {
    match dtype {
        _ if deterministic => 255,
        DType::F64 => 1024,
        _ => 2047,
    }
}

#[derive(Clone, Debug)]
pub struct CudnnPlan {
    pub deterministic: bool,
    function: Function<SettleKernel>,
    total: Total,
    /// Two i64 for each sample: its frames, and its labels or [`NO_PATH`].
    lengths: Region,
    costs: Region,
    frame_losses: Region,
    /// Without a gradient and with one: cuDNN's own workspace, and the size of the whole.
    workspaces: [(Region, usize); 2],
}

/// Refuses what cuDNN cannot do, or may not.
fn check_support(problem: &Problem, preference: Preference, deterministic: bool) -> Result {
    let (most, labels) = (most_labels(problem.dtype, deterministic), problem.lattice_labels());
    let rule = if preference.precision == Precision::Full {
        "can underflow on peaked input, so it needs `Precision::Reduced`".into()
    } else if !deterministic && preference.deterministic {
        "gives other bits on each run with this algorithm, so it needs `deterministic` off".into()
    } else if !matches!(problem.dtype, DType::F32 | DType::F64) {
        format!("takes no {}", problem.dtype)
    } else if problem.options.input_kind == InputKind::Scores {
        "always normalises, so it takes no scores".into()
    } else if problem.options.blank != 0 {
        format!("needs the blank to be class 0, not {}", problem.options.blank)
    } else if labels > most {
        format!("takes up to {most} labels in a target with this algorithm and type, and these may have {labels}")
    } else if problem.frames * problem.batch * problem.classes > i32::MAX as usize {
        "takes fewer than 2^31 elements".into()
    } else {
        return Ok(());
    };
    Err(Error::Unsupported(format!("cuDNN's CTC {rule}")))
}

/// Whether any sample could be cuDNN's.
fn has_work(problem: &Problem) -> bool {
    problem.batch > 0 && problem.longest_with_path() > 0
}

fn shape(problem: &Problem) -> [usize; 3] {
    [problem.frames, problem.batch, problem.classes]
}

/// Time-major and batch-major.
fn dense_strides(problem: &Problem) -> [[usize; 3]; 2] {
    let [frames, batch, classes] = shape(problem);
    [[batch * classes, classes, 1], [classes, frames * classes, 1]]
}

impl CudnnPlan {
    pub fn new(problem: &Problem, gpu: &Gpu, preference: Preference, deterministic: bool) -> Result<Self> {
        check_support(problem, preference, deterministic)?;
        let (&Problem { dtype, frames, batch, classes, .. }, mut regions) = (problem, Regions::default());
        let mut needs = [0; 2];
        if has_work(problem) {
            // The batch that needs most: every sample at full size, with as few repeats as can be.
            let longest = problem.longest_with_path();
            let transcripts = Transcripts {
                labels: (0..batch * longest).map(|at| (1 + at % (classes - 1)) as i32).collect(),
                label_lengths: vec![longest as i32; batch],
                input_lengths: vec![frames as i32; batch],
            };
            let call = CtcCall::new(dtype, [shape(problem), dense_strides(problem)[0]], &transcripts, deterministic)?;
            // SAFETY: the transcripts were made for this batch.
            needs = unsafe { [call.workspace_size(gpu, false)?, call.workspace_size(gpu, true)?] };
        }
        let total = Total::new(gpu, TotalKernel { operation: Operation::Ctc, math: dtype }, batch, &mut regions)?;
        let (lengths, costs) = (regions.add(&[batch, 2, size_of::<i64>()])?, regions.add(&[batch, dtype.size()])?);
        let frame_losses = regions.add(&[frames, batch, dtype.size()])?;
        let with = |bytes, mut regions: Regions| -> Result<_> { Ok((regions.add(&[bytes])?, regions.size())) };
        let workspaces = [with(needs[0], regions)?, with(needs[0].max(needs[1]), regions)?];
        let [function] = gpu.load([SettleKernel { dtype }])?;
        Ok(Self { deterministic, function, total, lengths, costs, frame_losses, workspaces })
    }

    pub fn workspace_size(&self, gradient: bool) -> usize {
        self.workspaces[usize::from(gradient)].1
    }

    /// The strides to give cuDNN, or why it cannot take these tensors.
    pub fn admit(problem: &Problem, run: &Run, queue: &Queue) -> Result<[usize; 3]> {
        let labels = &run.labels;
        let integers = [
            ("targets", labels.targets),
            ("input_lengths", labels.input_lengths),
            ("target_lengths", labels.target_lengths),
        ];
        if let Some((name, _)) = integers.into_iter().find(|(_, tensor)| !tensor.on_host) {
            return Err(Error::invalid(name, "device memory", "host memory, for cuDNN"));
        }
        if queue.is_capturing()? {
            return Err(Error::Unsupported("cuDNN's CTC reads labels on the host, so no graph can capture it".into()));
        }
        let as_viewed = |strides| Layout::strided(shape(problem), strides).strides;
        let refusal =
            |name, found: Tensor, expected| Error::invalid(name, format_args!("strides {:?}", found.strides), expected);
        let dense = dense_strides(problem).into_iter().find(|&strides| as_viewed(strides) == run.input.strides);
        let strides = dense.ok_or_else(|| refusal("input", run.input, "a dense one with classes last, for cuDNN"))?;
        match run.gradient {
            Some(gradient) if gradient.strides != run.input.strides => {
                Err(refusal("gradient", gradient, "the input's, for cuDNN"))
            }
            _ => Ok(strides),
        }
    }

    /// # Safety
    ///
    /// As for any engine's run; the strides must come from [`Self::admit`].
    pub unsafe fn run(&self, problem: &Problem, run: &Run, strides: [usize; 3], queue: &Queue) -> Result {
        let (transcripts, lengths) = sort_samples(problem, run);
        let has_stand_ins = lengths.chunks(2).any(|sample| sample[1] <= 0);
        let address = lengths.as_ptr().expose_provenance();
        let mut lengths = Tensor { address, dtype: DType::I64, on_host: true, strides: [2, 1, 0] };
        let mut uploads = [("input_lengths", &mut lengths, [problem.batch, 2])];
        // SAFETY: there are two integers for each sample, here and in the region.
        unsafe { queue.move_to_device(&mut uploads, self.lengths.within(run.workspace)) }?;

        let (costs, (library, _)) =
            (self.costs.within(run.workspace), self.workspaces[usize::from(run.gradient.is_some())]);
        if has_work(problem) {
            let call = CtcCall::new(problem.dtype, [shape(problem), strides], &transcripts, self.deterministic)?;
            // SAFETY: the transcripts were made for this batch.
            let bytes = unsafe { call.workspace_size(queue.gpu, run.gradient.is_some()) }?;
            if bytes > library.bytes() {
                let message = format!("it wants {bytes} bytes for this batch, and {} for the largest", library.bytes());
                return Err(Error::Cuda { call: "cudnnGetCTCLossWorkspaceSize", message });
            }
            let gradient = run.gradient.map_or(0, |gradient| gradient.address);
            // SAFETY: the tensors are dense and bound to this shape, and the labels were checked.
            unsafe { call.run([run.input.address, costs, gradient, library.within(run.workspace)], bytes, queue) }?;
        }

        let reduction = problem.options.reduction;
        let (sample_losses, total_loss) = run.losses(reduction);
        let [frames, batch, classes] = shape(problem).map(|size| size as u64);
        let job = |phase: Phase| Job {
            frames,
            batch,
            classes,
            phase: phase as u64,
            is_mean: (reduction == Reduction::Mean).into(),
            zero_infinity: problem.options.zero_infinity.into(),
            costs: costs as u64,
            frame_losses: self.frame_losses.within(run.workspace) as u64,
            ledger: self.total.ledger(run.workspace),
            lengths: lengths.into(),
            input: run.input.into(),
            upstream: run.upstream.into(),
            sample_losses: sample_losses.into(),
            gradient: run.gradient.into(),
        };
        let divisor = if reduction == Reduction::Mean { problem.batch.max(1) } else { 1 };
        let rows = |is_needed: bool| usize::from(is_needed) * problem.frames * problem.batch;
        let phases = [
            (Phase::Frames, rows(has_stand_ins)),
            (Phase::Samples, problem.batch),
            (Phase::Gradient, rows(run.gradient.is_some())),
        ];
        // SAFETY: the tensors are bound to these sizes, and the second launch fills the ledger.
        unsafe {
            for (phase, planes) in phases {
                queue.launch(self.function, Launch::new(planes.div_ceil(PLANES), UNITS, 0)?, &job(phase))?;
            }
            self.total.launch(queue, run.workspace, total_loss, Divisor::Count(divisor), problem.classes)
        }
    }
}

/// What cuDNN is told of each sample, and what our kernel is. The labels must be on the host, and checked.
fn sort_samples(problem: &Problem, run: &Run) -> (Transcripts, Vec<i64>) {
    let (mut transcripts, mut lengths) = (Transcripts::default(), Vec::new());
    for target in run.labels.each_target(problem) {
        // SAFETY: they are on the host, and were bound as `batch` integers.
        let frames = unsafe { run.labels.input_lengths.integer(target.sample, 0) } as usize;
        let labels: Vec<_> = run.labels.labels_of(problem, target).map(|label| label as i32).collect();
        let has_path = run.labels.frames_needed(problem, target) <= frames;
        lengths.extend([frames as i64, if has_path { labels.len() as i64 } else { NO_PATH }]);
        let (labels, frames) = if has_path && !labels.is_empty() { (&labels[..], frames) } else { (&[1][..], 1) };
        transcripts.labels.extend(labels);
        transcripts.label_lengths.push(labels.len() as i32);
        transcripts.input_lengths.push(frames as i32);
    }
    (transcripts, lengths)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC; scripts/check runs it"]
    fn every_variant_compiles_for_every_architecture() {
        crate::cuda::compile::tests::assert_compile([DType::F32, DType::F64].map(|dtype| SettleKernel { dtype }));
    }
}

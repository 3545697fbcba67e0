//! What the loss and alignment both give their CUDA kernels: the sizes and labels of the lattices.

use super::kernels::{Job, Part, STARTS_UNITS, Sizes};
use super::labels::Labels;
use super::{Problem, Targets};
use crate::Result;
use crate::cuda::kernel::team::REDUCTION_BYTES;
use crate::cuda::{Launch, Queue};
use crate::tensor::Tensor;

/// Labels that all the lattices together have room for.
pub fn label_room(problem: &Problem) -> usize {
    match problem.targets {
        Targets::Padded { .. } => problem.batch * problem.lattice_labels(),
        Targets::Concatenated { total, .. } => total,
    }
}

/// The sizes that follow from the problem alone.
pub fn lattice_sizes(problem: &Problem) -> Sizes {
    let &Problem { frames, batch, classes, targets, options, .. } = problem;
    let (longest, concatenated) = (problem.lattice_labels(), matches!(targets, Targets::Concatenated { .. }));
    Sizes {
        frames: frames as u64,
        batch: batch as u64,
        classes: classes as u64,
        blank: options.blank as u64,
        input_kind: options.input_kind as u64,
        reduction: options.reduction as u64,
        zero_infinity: options.zero_infinity.into(),
        longest: targets.longest() as u64,
        concatenated: concatenated.into(),
        total_labels: label_room(problem) as u64,
        lattice_labels: longest as u64,
        ..Sizes::default()
    }
}

/// Padded targets need none.
pub fn starts_launch(sizes: &Sizes) -> Result<Launch> {
    Launch::new(sizes.concatenated as usize, STARTS_UNITS as usize, REDUCTION_BYTES)
}

/// Room for labels and lengths that come from the host.
pub fn upload_bytes(problem: &Problem) -> usize {
    (problem.stored_labels() + 2 * problem.batch) * size_of::<i64>()
}

/// A job for the whole batch that has only its inputs, all of them on the GPU.
///
/// # Safety
///
/// The tensors must be bound to the problem and the queue, whose context is current, and `uploads` must have
/// [`upload_bytes`].
pub unsafe fn lattice_job(
    problem: &Problem,
    input: Tensor,
    mut labels: Labels,
    uploads: usize,
    queue: &Queue,
) -> Result<Job> {
    let targets_shape = match problem.targets {
        Targets::Padded { width } => [problem.batch, width],
        Targets::Concatenated { total, .. } => [total, 1],
    };
    let mut integers = [
        ("targets", &mut labels.targets, targets_shape),
        ("input_lengths", &mut labels.input_lengths, [problem.batch, 1]),
        ("target_lengths", &mut labels.target_lengths, [problem.batch, 1]),
    ];
    // SAFETY: these are the bound shapes, and `uploads` has room for all three.
    unsafe { queue.move_to_device(&mut integers, uploads) }?;
    Ok(Job {
        part: Part { count: problem.batch as u64, ..Part::default() },
        status: queue.status(),
        input: input.into(),
        targets: labels.targets.into(),
        input_lengths: labels.input_lengths.into(),
        target_lengths: labels.target_lengths.into(),
        ..Job::default()
    })
}

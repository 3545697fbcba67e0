//! Finds the gain on the CPU.

use super::Gain;
use crate::tensor::Tensor;
use std::ptr::with_exposed_provenance_mut as pointer;

/// # Safety
///
/// The step's tensors must be on the host, and hold what it names.
pub unsafe fn find_gain(step: &Gain) {
    // SAFETY: the caller vouches for the elements.
    let value =
        |tensor: Option<Tensor>, index| tensor.map_or(1.0, |tensor| unsafe { tensor.element::<f32>(index).read() });
    let greatest = |(tensor, count): (Option<Tensor>, usize), labels: Option<(Tensor, usize, i64)>| {
        let counts = |&index: &usize| {
            let Some((labels, inner, ignored)) = labels else { return true };
            // SAFETY: there is a label for each element.
            ignored != unsafe { labels.integer(index / inner, index % inner) }
        };
        (0..count)
            .filter(counts)
            .map(|index| value(tensor, index).abs())
            .filter(|it| it.is_finite())
            .fold(0.0, f32::max)
    };
    // SAFETY: likewise.
    unsafe {
        let divisor = if step.divisor_at == 0 { 1.0 } else { pointer::<f64>(step.divisor_at).read() };
        let room = step.headroom * (divisor as f32).abs()
            / greatest(step.upstream, step.labels)
            / greatest(step.weights, None);
        let gain = f32::from_bits(f32::min(room.max(Gain::LEAST), 1.0 / Gain::LEAST).to_bits() & Gain::EXPONENT);
        let to = pointer::<f32>(step.to);
        to.write(1.0 / gain);
        (0..step.upstream.1).for_each(|index| to.add(1 + index).write(value(step.upstream.0, index) * gain));
    }
}

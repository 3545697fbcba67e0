//! The backward pass for a gradient that forward has computed.

use super::Move;
use crate::target::Target;
use crate::tensor::{Tensor, Wanted};
use crate::{DType, Device, Preference, Result, Stream, View, ViewMut};

/// `gradient = factor * source`, rounded once. Without a source it works in place, and then a factor of one costs
/// no memory traffic.
///
/// The tensors have one dimension, and `factor` one element. It and the source are f64 for an f64 gradient, else f32.
///
/// ```
/// use losshead::{Stream, View, bf16, scale_gradient};
///
/// let mut gradient = [bf16::ZERO; 2];
/// scale_gradient(Some(View::from(&[1.0f32, -3.0])), View::from(&[0.5f32]), (&mut gradient).into(), &Stream::cpu())?;
/// assert_eq!(gradient.map(f32::from), [0.5, -1.5]);
/// # Ok::<(), losshead::Error>(())
/// ```
pub fn scale_gradient(source: Option<View>, factor: View, gradient: ViewMut, stream: &Stream) -> Result {
    let (math, shape) = ([gradient.dtype().math()], [gradient.shape().last().copied().unwrap_or(1)]);
    let types = if source.is_some() { DType::FLOATS } else { &[DType::F32, DType::F64] };
    let gradient = gradient.bind(Wanted::new("gradient", types, &shape), stream)?;
    let source = source.map(|view| view.bind(Wanted::new("source", &math, &shape), stream)).transpose()?;
    let factor = factor.bind(Wanted::new("factor", &math, &[]), stream)?;
    let (to, target) = (gradient.tensor, Target::new(stream.device(), Preference::default())?);
    let from = source.as_ref().map_or(to, |source| source.tensor);

    // Threads share rows, and a GPU's rows have 32-bit indices.
    let width: usize = if stream.device() == Device::Cpu { 1 << 12 } else { 1 << 30 };
    let (rows, rest) = (shape[0] / width, shape[0] % width);
    for (first, size) in
        [(0, [rows, width]), (rows * width, [1, rest])].into_iter().filter(|(_, size)| !size.contains(&0))
    {
        let [from, to] = [from, to].map(|it| Tensor {
            strides: [0, if size[0] > 1 { width * it.strides[0] } else { 0 }, it.strides[0]],
            ..it.starting_at([first, 0, 0])
        });
        // SAFETY: these rows are within the bound tensors, and their guards outlive the call.
        unsafe { Move { factor_at: factor.tensor.address, ..Move::copy(from, to, size) }.run(target, stream) }?;
    }
    Ok(())
}

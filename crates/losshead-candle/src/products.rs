//! Matmul and quantising, for inference.

use crate::streams::{Faults, with_stream};
use crate::tensors::{Input, Output, untracked, view_of};
use candle_core::{DType, Error, Result, Shape, Tensor};
use losshead::Preference;
use losshead::matmul::{Activation, Addend, Operands, Scaling, multiply};

/// The terms of `d_scale * activation(alpha * A B + beta * C + bias)` besides A and B.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use losshead_candle::{Activation, Matmul};
///
/// let (input, weight) = (Tensor::new(&[[1f32, 2.0]], &Device::Cpu)?, Tensor::new(&[[3f32, 4.0], [0.0, -1.0]], &Device::Cpu)?);
/// let layer = Matmul { activation: Activation::Relu, ..Matmul::default() };
/// assert_eq!(layer.run(&input, &weight.t()?)?.to_vec2::<f32>()?, [[11.0, 0.0]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Matmul<'a> {
    /// `[n]`, or one for each matrix of the batch.
    pub bias: Option<&'a Tensor>,
    /// The identity at first.
    pub activation: Activation,
    /// Of the result's shape, or what broadcasts to that.
    pub c: Option<&'a Tensor>,
    /// One at first.
    pub alpha: f64,
    /// One at first.
    pub beta: f64,
    /// The f32 scales of an FP8 A.
    pub a_scale: Option<(Scaling, &'a Tensor)>,
    /// The f32 scales of an FP8 B.
    pub b_scale: Option<(Scaling, &'a Tensor)>,
    /// One f32 that an FP8 result is multiplied by before it is rounded.
    pub d_scale: Option<&'a Tensor>,
    /// The result's type: by default A's, or bf16 for FP8.
    pub dtype: Option<DType>,
    /// Precision, tuning and the workspace limit.
    pub preference: Preference,
}

impl Default for Matmul<'_> {
    fn default() -> Self {
        Self {
            bias: None,
            activation: Activation::Identity,
            c: None,
            alpha: 1.0,
            beta: 1.0,
            a_scale: None,
            b_scale: None,
            d_scale: None,
            dtype: None,
            preference: Preference::default(),
        }
    }
}

impl Matmul<'_> {
    /// Multiplies `[.., m, k]` by `[.., k, n]`, with any strides. Batch dimensions broadcast.
    pub fn run(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.compute(a, b, None)
    }

    /// Also gives the result's greatest magnitude, before `d_scale` and rounding.
    pub fn run_with_amax(&self, a: &Tensor, b: &Tensor) -> Result<(Tensor, Tensor)> {
        let mut amax = Output::new("amax", (), DType::F32, a.device())?;
        Ok((self.compute(a, b, Some(&mut amax))?, amax.into_tensor()))
    }

    fn compute(&self, a: &Tensor, b: &Tensor, amax: Option<&mut Output>) -> Result<Tensor> {
        let (Some((a_batch, &[m, _])), Some((b_batch, &[_, n]))) =
            (a.dims().split_last_chunk(), b.dims().split_last_chunk())
        else {
            let found = format!("shapes {:?} and {:?}", a.dims(), b.dims());
            return Err(Error::wrap(losshead::Error::invalid("a, b", found, "[.., m, k] and [.., k, n]")));
        };
        let batch = Shape::from(a_batch).broadcast_shape_binary_op(&Shape::from(b_batch), "matmul")?;
        let shape = batch.clone().extend(&[m, n]);
        let c = self.c.map(|c| c.broadcast_as(&shape)).transpose()?;
        let scales = |scale: Option<(Scaling, _)>| {
            (scale.map(|(_, scales)| scales), if matches!(scale, Some((Scaling::Row, _))) { 1 } else { 2 })
        };
        let given = [
            ("a", (Some(a), 2)),
            ("b", (Some(b), 2)),
            ("c", (c.as_ref(), 2)),
            ("bias", (self.bias, 1)),
            ("a_scale", scales(self.a_scale)),
            ("b_scale", scales(self.b_scale)),
            ("d_scale", (self.d_scale, 2)),
        ];
        let mut tensors = Vec::with_capacity(given.len());
        for (name, (tensor, rank)) in given {
            tensors.push((name, tensor.map(|it| with_one_batch_axis(untracked(name, it)?, &batch, rank)).transpose()?));
        }
        let inputs: Vec<_> = tensors.iter().map(|(name, it)| it.as_ref().map(|it| Input::new(name, it))).collect();
        let views = inputs.iter().map(view_of);
        let [Some(a_view), Some(b_view), c, bias, a_scale, b_scale, d_scale] = views.collect::<Result<Vec<_>>>()?[..]
        else {
            unreachable!("there is one for each that was given");
        };

        let dtype = self.dtype.unwrap_or(if a.dtype() == DType::F8E4M3 { DType::BF16 } else { a.dtype() });
        let mut d = Output::new("d", (batch.elem_count(), m, n), dtype, a.device())?;
        let mut operands = Operands::new(a_view, b_view, d.view()?);
        (operands.c, operands.bias, operands.d_scale) = (c.map(Addend::Separate), bias, d_scale);
        (operands.alpha, operands.beta, operands.activation) = (self.alpha, self.beta, self.activation);
        operands.a_scale = self.a_scale.map(|(scaling, _)| scaling).zip(a_scale);
        operands.b_scale = self.b_scale.map(|(scaling, _)| scaling).zip(b_scale);
        operands.amax = amax.map(Output::view).transpose()?;
        with_stream(a.device(), Faults::Ignored, |stream| {
            multiply(&mut operands, self.preference, stream).map_err(Error::wrap)
        })?;
        d.into_tensor().reshape(shape)
    }
}

/// Gives E4M3 elements and their f32 scales: one, or with [`Scaling::Row`] one for each row.
pub fn quantize(input: &Tensor, scaling: Scaling) -> Result<(Tensor, Tensor)> {
    let (whole, device) = (untracked("input", input)?.dims(), input.device());
    let input = if whole.len() > 3 { input.flatten_to(whole.len() - 3)? } else { input.clone() };
    let of_scales = |dims: &[usize]| match dims {
        [rows @ .., _] if scaling == Scaling::Row => Shape::from(rows),
        _ => Shape::from(()),
    };
    let mut elements = Output::new("output", input.shape(), DType::F8E4M3, device)?;
    let mut scales = Output::new("scales", of_scales(input.dims()), DType::F32, device)?;
    let values = Input::new("input", &input);
    with_stream(device, Faults::Ignored, |stream| {
        losshead::quantize::quantize(values.view()?, scaling, elements.view()?, scales.view()?, stream)
            .map_err(Error::wrap)
    })?;
    Ok((elements.into_tensor().reshape(whole)?, scales.into_tensor().reshape(of_scales(whole))?))
}

/// The last `rank` dimensions are the operand's own.
fn with_one_batch_axis(tensor: &Tensor, batch: &Shape, rank: usize) -> Result<Tensor> {
    if batch.rank() <= 1 || tensor.rank() <= rank {
        return Ok(tensor.clone());
    }
    let whole = batch.clone().extend(&tensor.dims()[tensor.rank() - rank..]);
    let tensor = tensor.broadcast_as(whole)?;
    // candle copies what is not dense by rows, so a transposed factor is flattened as it is stored.
    if rank == 2 && !tensor.is_contiguous() && tensor.t()?.is_contiguous() {
        return tensor.t()?.flatten_to(batch.rank() - 1)?.t();
    }
    tensor.flatten_to(batch.rank() - 1)
}

//! Matmul and quantising. Each takes its outputs, then the arguments of its torch operator.

use crate::arguments::{Tensor, Wishes, choice, optional, view, view_mut};
use crate::error::{Result, renamed};
use crate::streams::{self, Faults};
use losshead::View;
use losshead::matmul::{Activation, Addend, Operands, Scaling, multiply};
use pyo3::prelude::*;

type Scale<'py> = Option<(String, Tensor<'py>)>;

fn scale<'a>(name: &'static str, scale: &'a Scale) -> Result<Option<(Scaling, View<'a>)>> {
    let Some((scaling, scales)) = scale else { return Ok(None) };
    Ok(Some((choice(name, scaling, &SCALINGS)?, view(name, scales)?)))
}

const SCALINGS: [(&str, Scaling); 4] = [
    ("tensor", Scaling::Tensor),
    ("row", Scaling::Row),
    ("1x128", Scaling::Blocks1x128),
    ("128x128", Scaling::Blocks128x128),
];

#[pyfunction]
pub fn matmul(
    outputs: (Tensor, Option<Tensor>),
    wishes: Wishes,
    terms: (Tensor, Tensor, Option<Tensor>, Option<Tensor>),
    scales: (Scale, Scale, Option<Tensor>),
    alpha: f64,
    beta: f64,
    activation: Option<&str>,
) -> Result {
    let ((d, amax), (a, b, c, bias), (a_scale, b_scale, d_scale)) = (outputs, terms, scales);
    let mut operands = Operands::new(view("a", &a)?, view("b", &b)?, view_mut("out_dtype", &d)?);
    (operands.alpha, operands.beta) = (alpha, beta);
    operands.c = optional(view, "c", &c)?.map(Addend::Separate);
    operands.bias = optional(view, "bias", &bias)?;
    operands.a_scale = scale("scale_a", &a_scale)?;
    operands.b_scale = scale("scale_b", &b_scale)?;
    operands.d_scale = optional(view, "scale_out", &d_scale)?;
    operands.amax = optional(view_mut, "amax", &amax)?;
    if let Some(name) = activation {
        operands.activation =
            choice("activation", name, &[("relu", Activation::Relu), ("gelu_tanh", Activation::GeluTanh)])?;
    }
    streams::run(a.py(), operands.a.device(), Faults::Ignored, |stream| {
        let names = &[("a_scale", "scale_a"), ("b_scale", "scale_b"), ("d_scale", "scale_out"), ("d", "out_dtype")];
        multiply(&mut operands, wishes.into(), stream).map_err(renamed(names))
    })
}

#[pyfunction]
pub fn quantize(outputs: (Tensor, Tensor), input: Tensor, scaling: &str) -> Result {
    let scaling = choice("scaling", scaling, &SCALINGS[..2])?;
    let (values, elements, scales) =
        (view("input", &input)?, view_mut("dtype", &outputs.0)?, view_mut("scales", &outputs.1)?);
    streams::run(input.py(), values.device(), Faults::Ignored, |stream| {
        losshead::quantize::quantize(values, scaling, elements, scales, stream)
    })
}

//! From Python's values to the library's.

use crate::dlpack;
use crate::error::Result;
use losshead::ctc::InputKind;
use losshead::{DType, Device, Error, Precision, Preference, View, ViewMut};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

pub type Tensor<'py> = Bound<'py, PyAny>;

/// Shows `make` a tensor's device, type, address, span, shape and strides.
fn with_parts<V>(
    name: &'static str,
    tensor: &Tensor,
    make: impl FnOnce(Device, DType, usize, usize, [&[usize]; 2]) -> losshead::Result<V>,
) -> Result<V> {
    let description = dlpack::torch().describe(tensor)?;
    let Some(device) = description.device() else {
        return Err(Error::invalid(name, format!("a tensor on {}", tensor.getattr("device")?), "cpu or cuda").into());
    };
    let Some(dtype) = description.dtype() else {
        let expected = "a type that this argument can have";
        return Err(Error::invalid(name, format!("type {}", tensor.getattr("dtype")?), expected).into());
    };
    // SAFETY: no Python code runs from the description to the end of this function.
    let layout @ [shape, strides] = unsafe { description.layout() };
    let reach = shape.iter().zip(strides).map(|(size, stride)| Some(size.checked_sub(1)? * stride));
    let span = reach.sum::<Option<usize>>().map_or(0, |last| last + 1);
    Ok(make(device, dtype, description.address(), span, layout)?)
}

pub fn view<'a>(name: &'static str, tensor: &'a Tensor) -> Result<View<'a>> {
    with_parts(name, tensor, |device, dtype, address, span, [shape, strides]| {
        // SAFETY: the borrow keeps the tensor alive, and torch orders its uses by the current stream.
        unsafe { View::from_raw(device, dtype, address, span) }.laid_out(name, shape, strides)
    })
}

/// For a tensor that the package has just made.
pub fn view_mut<'a>(name: &'static str, tensor: &'a Tensor) -> Result<ViewMut<'a>> {
    with_parts(name, tensor, |device, dtype, address, span, [shape, strides]| {
        // SAFETY: as above, and nothing else has the tensor yet.
        unsafe { ViewMut::from_raw(device, dtype, address, span) }.in_huge_pages().laid_out(name, shape, strides)
    })
}

/// [`view`] or [`view_mut`] for a tensor that may be `None`.
pub fn optional<'a, 'py, V>(
    make: fn(&'static str, &'a Tensor<'py>) -> Result<V>,
    name: &'static str,
    tensor: &'a Option<Tensor<'py>>,
) -> Result<Option<V>> {
    tensor.as_ref().map(|tensor| make(name, tensor)).transpose()
}

/// A tensor or a tuple of integers, whose values go in `store`.
pub fn lengths<'a>(name: &'static str, given: &'a Bound<PyAny>, store: &'a mut Vec<i64>) -> Result<View<'a>> {
    let Ok(tuple) = given.cast::<PyTuple>() else { return view(name, given) };
    for length in tuple.iter_borrowed() {
        store.push(length.extract().map_err(|_| Error::invalid(name, format_args!("{:?}", *length), "integers"))?);
    }
    Ok(View::from(&*store))
}

pub fn choice<T: Copy>(name: &'static str, text: &str, choices: &[(&str, T)]) -> losshead::Result<T> {
    choices.iter().find(|(known, _)| *known == text).map(|&(_, value)| value).ok_or_else(|| {
        let known: Vec<_> = choices.iter().map(|(known, _)| format!("{known:?}")).collect();
        Error::invalid(name, format_args!("{text:?}"), known.join(" or "))
    })
}

pub fn input_kind(name: &str) -> losshead::Result<InputKind> {
    choice(
        "input_kind",
        name,
        &[("log_probs", InputKind::LogProbs), ("logits", InputKind::Logits), ("scores", InputKind::Scores)],
    )
}

pub fn blank_of(blank: i64) -> losshead::Result<usize> {
    blank.try_into().map_err(|_| Error::invalid("blank", blank, "a class, from 0 on"))
}

/// The package's `Preference`: whether precision may be reduced, determinism, tuning and the workspace limit.
#[derive(FromPyObject)]
pub struct Wishes(bool, bool, bool, Option<usize>);

impl From<Wishes> for Preference {
    fn from(Wishes(is_reduced, deterministic, tuned, workspace_limit): Wishes) -> Self {
        let mut preference = Self::default().with_determinism(deterministic).with_tuning(tuned);
        preference.workspace_limit = workspace_limit;
        preference.with_precision(if is_reduced { Precision::Reduced } else { Precision::Full })
    }
}

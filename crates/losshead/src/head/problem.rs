//! What a head computes, and the checks on its layer.

use super::{HeadLoss, Layer, Projected, Request, Samples};
use crate::matmul::{MAX_SIZE, Storage};
use crate::plan::check_limit;
use crate::tensor::{Bound, Tensor, Wanted};
use crate::{Error, Result, Stream, ViewMut};

/// A loss's problem, the layer's strides and the gradients that are wanted: all that planning needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Problem<L> {
    /// Its classes are the layer's.
    pub(super) loss: L,
    pub(super) hidden: usize,
    pub(super) wants_input_gradient: bool,
    pub(super) layer: Parameters<Storage>,
}

/// Something for each of the layer's tensors. Each is one matrix, and a bias is its one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parameters<T> {
    pub weight: T,
    pub bias: Option<T>,
    /// Of the weight and of the bias.
    pub gradients: [Option<T>; 2],
}

impl<T> Parameters<T> {
    pub fn map<U>(&self, convert: impl Fn(&T) -> U) -> Parameters<U> {
        let gradients = self.gradients.each_ref().map(|it| it.as_ref().map(&convert));
        Parameters { weight: convert(&self.weight), bias: self.bias.as_ref().map(&convert), gradients }
    }
}

impl<L: HeadLoss> Problem<L> {
    /// `loss` is the problem of the batch as it is, with the features for classes. The tensors are only looked at.
    pub fn of(loss: L, layer: Layer, request: &mut Request, stream: &Stream) -> Result<Self> {
        let hidden = loss.input_shape().as_ref()[2];
        let &[classes, _] = layer.weight.shape() else {
            return Err(Error::invalid(
                "weight",
                format_args!("shape {:?}", layer.weight.shape()),
                "[classes, hidden]",
            ));
        };
        let loss = loss.with_classes(classes);
        loss.check()?;
        loss.check_head()?;
        check_limit("hidden", hidden, MAX_SIZE)?;
        let Request { input_gradient, weight_gradient, bias_gradient, .. } = request;
        let bound = bind(
            &loss,
            hidden,
            layer,
            [weight_gradient.as_mut().map(ViewMut::reborrow), bias_gradient.as_mut().map(ViewMut::reborrow)],
            stream,
        )?;
        Ok(Self {
            loss,
            hidden,
            wants_input_gradient: input_gradient.is_some(),
            layer: bound.map(|it| Storage::of(it.tensor)),
        })
    }

    /// The problem of the loss, on the logits.
    pub fn loss(&self) -> &L {
        &self.loss
    }

    pub(super) fn classes(&self) -> usize {
        self.loss.input_shape().as_ref()[2]
    }

    pub(super) fn input_shape(&self) -> [usize; 3] {
        let shape = self.loss.input_shape();
        [shape.as_ref()[0], shape.as_ref()[1], self.hidden]
    }

    /// The input's first two dimensions, in the order in which chunks take their rows.
    pub(super) fn grid(&self) -> [usize; 2] {
        let [first, second, _] = self.input_shape();
        if L::SAMPLES == Samples::Sequences { [second, first] } else { [first, second] }
    }

    /// A tensor of the input's shape, in that order.
    pub(super) fn on_grid(tensor: Tensor) -> Tensor {
        if L::SAMPLES == Samples::Sequences { tensor.swapping(0, 1) } else { tensor }
    }

    /// The most rows in a sample.
    pub(super) fn sample_rows(&self) -> usize {
        if L::SAMPLES == Samples::Sequences { self.grid()[1] } else { 1 }
    }

    pub(super) fn wants_gradient(&self) -> bool {
        self.wants_input_gradient || self.layer.gradients.iter().any(Option::is_some)
    }

    /// Refuses a layer that the plan cannot run on. Gradients may be left out.
    pub(super) fn admit(&self, found: Parameters<Storage>, has_input_gradient: bool) -> Result {
        let planned = &self.layer;
        let pairs = [
            ("weight", Some(found.weight), Some(planned.weight)),
            ("bias", found.bias, planned.bias),
            ("weight_gradient", found.gradients[0].or(planned.gradients[0]), planned.gradients[0]),
            ("bias_gradient", found.gradients[1].or(planned.gradients[1]), planned.gradients[1]),
        ];
        if let Some((name, found, planned)) = pairs.into_iter().find(|(_, found, planned)| found != planned) {
            return Err(Error::invalid(name, format_args!("{found:?}"), format_args!("{planned:?}, as planned")));
        }
        if has_input_gradient && !self.wants_input_gradient {
            return Err(Error::invalid("input_gradient", "one", "none, as planned"));
        }
        Ok(())
    }
}

pub fn bind<'s, 'a: 's, L: Projected>(
    loss: &L,
    hidden: usize,
    layer: Layer<'s>,
    [weight_gradient, bias_gradient]: [Option<ViewMut<'a>>; 2],
    stream: &'s Stream,
) -> Result<Parameters<Bound<'s>>> {
    let (classes, types) = (loss.input_shape().as_ref()[2], [loss.dtype(), loss.dtype().math()]);
    let (matrix, vector, of_gradients) = ([classes, hidden], [classes], gradient_types(&types));
    let with_axes = |count| {
        move |mut bound: Bound<'s>| {
            bound.tensor = bound.tensor.with_leading_axes(count);
            bound
        }
    };
    let gradient = |name, view: Option<ViewMut<'a>>, shape: &[usize]| {
        view.map(|view| view.bind(Wanted::new(name, of_gradients, shape), stream).map(with_axes(3 - shape.len())))
            .transpose()
    };
    Ok(Parameters {
        weight: layer.weight.bind(Wanted::new("weight", &types[..1], &matrix), stream).map(with_axes(1))?,
        bias: layer
            .bias
            .map(|view| view.bind(Wanted::new("bias", &types[..1], &vector), stream).map(with_axes(2)))
            .transpose()?,
        gradients: [
            gradient("weight_gradient", weight_gradient, &matrix)?,
            gradient("bias_gradient", bias_gradient, &vector)?,
        ],
    })
}

/// A storage type and its type for arithmetic, without a repeat.
pub fn gradient_types(both: &[crate::DType; 2]) -> &[crate::DType] {
    if both[0] == both[1] { &both[..1] } else { both }
}

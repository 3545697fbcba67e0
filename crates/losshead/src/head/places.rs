//! Where a head's tensors are in one run, and the products and moves that it makes of them.

use super::problem::Parameters;
use crate::matmul::Terms;
use crate::moves::Move;
use crate::tensor::Tensor;

pub struct Places {
    pub features: Tensor,
    pub logits: Tensor,
    pub logit_gradient: Tensor,
    pub feature_gradient: Tensor,
    pub ones: Tensor,
    pub hidden: usize,
    /// The features with their padding.
    pub depth: usize,
    /// The caller's.
    pub layer: Parameters<Tensor>,
    /// The classes that are read in place, and the rest. Either may be empty.
    pub parts: [Part; 2],
}

/// Classes that go through the same products.
pub struct Part {
    pub first: usize,
    pub classes: usize,
    pub padded: usize,
    /// From the first class on. Its gradients are where they are summed.
    pub layer: Parameters<Tensor>,
}

impl Places {
    fn parts(&self) -> impl Iterator<Item = &Part> {
        self.parts.iter().filter(|part| part.classes > 0)
    }

    /// A part's share of the caller's weight and bias, or of their gradients, with its rows and columns.
    fn shares(&self, part: &Part, [weight, bias]: [Option<Tensor>; 2]) -> [Option<(Tensor, [usize; 2])>; 2] {
        [
            weight.map(|it| (it.starting_at([0, part.first, 0]), [part.classes, self.hidden])),
            bias.map(|it| (it.starting_at([0, 0, part.first]), [1, part.classes])),
        ]
    }

    /// What copies the rest of the layer. The classes that pad it get logits of zero, and need a gradient of zero.
    pub fn paddings(&self, rows: usize, has_gradient: bool) -> impl Iterator<Item = Move> {
        let rest = &self.parts[1];
        let [weight, bias] = self.shares(rest, [Some(self.layer.weight), self.layer.bias]);
        let copy = |((from, sourced), to), size| Move { sourced, ..Move::copy(from, to, size) };
        let past_classes = self.logit_gradient.starting_at([0, 0, rest.first + rest.classes]);
        let is_apart = has_gradient && self.logit_gradient.address != self.logits.address;
        let steps = [
            weight.zip(Some(rest.layer.weight)).map(|both| copy(both, [rest.padded, self.depth])),
            bias.zip(rest.layer.bias).map(|both| copy(both, [1, rest.padded])),
            is_apart.then(|| Move::fill(past_classes, [rows, rest.padded - rest.classes], 0.0)),
        ];
        steps.into_iter().flatten()
    }

    /// The products that give a chunk's logits.
    pub fn forward(&self, rows: usize) -> impl Iterator<Item = Terms> {
        self.parts().map(move |part| Terms {
            sizes: [rows, part.padded, self.depth],
            a: self.features,
            b: part.layer.weight.swapping(1, 2),
            d: self.logits.starting_at([0, 0, part.first]),
            bias: part.layer.bias,
            adds: false,
        })
    }

    /// The products that take their gradient back. With `adds`, the layer's gradients already hold earlier chunks'.
    pub fn backward(&self, rows: usize, to_input: bool, adds: bool) -> impl Iterator<Item = Terms> {
        self.parts().flat_map(move |&Part { first, padded, layer, .. }| {
            let (depth, gradient) = (self.depth, self.logit_gradient.starting_at([0, 0, first]));
            let product = |sizes, a, b, d, adds| Terms { sizes, a, b, d, bias: None, adds };
            let [of_weight, of_bias] = layer.gradients;
            let products = [
                to_input
                    .then(|| product([rows, depth, padded], gradient, layer.weight, self.feature_gradient, first > 0)),
                of_weight.map(|d| product([padded, depth, rows], gradient.swapping(1, 2), self.features, d, adds)),
                of_bias.map(|d| product([1, padded, rows], self.ones, gradient, d, adds)),
            ];
            products.into_iter().flatten()
        })
    }

    /// What gives the caller the layer's gradients: zeros without sums, or else those times the factor, rounded once.
    pub fn deliveries(&self, has_sums: bool, factor_at: usize) -> impl Iterator<Item = Move> {
        let pairs =
            self.parts().flat_map(|part| self.shares(part, self.layer.gradients).into_iter().zip(part.layer.gradients));
        pairs.filter_map(move |(given, sums)| match given.zip(sums)? {
            ((to, size), _) if !has_sums => Some(Move::fill(to, size, 0.0)),
            ((to, size), from) => {
                (from.address != to.address || factor_at != 0).then(|| Move { factor_at, ..Move::copy(from, to, size) })
            }
        })
    }
}

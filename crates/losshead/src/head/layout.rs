//! A head's workspace, and the products that it makes of it.

use super::problem::{Parameters, Problem};
use super::steps::Move;
use super::{Projected, Samples};
use crate::matmul::Terms;
use crate::tensor::Tensor;
use crate::workspace::{Region, Regions};
use crate::{DType, Device, Preference, Result};

/// Bytes for a chunk's rows, unless that is fewer than [`FULL_RATE_ROWS`]. Each chunk reads and writes the whole
/// gradient of the weight.
const CHUNK_BYTES: usize = 768 << 20;
const FULL_RATE_ROWS: usize = 1024;
/// Tensor cores want every size to be a multiple of this.
const GRANULE: usize = 8;
/// Rows and odd classes are cut at multiples of this, which also keeps the number of plans small.
const TILE: usize = 128;
/// Rows of a chunk start at whole cache lines.
const PITCH: usize = 128;
/// Room for any algorithm that the tuner may find for a product.
const RACE_BYTES: usize = 33 << 20;

/// A `[rows, columns]` tensor in the workspace.
#[derive(Clone, Copy, Debug)]
struct Matrix {
    region: Region,
    dtype: DType,
    pitch: usize,
}

#[derive(Clone, Debug)]
pub struct Layout {
    /// The most rows in a chunk.
    pub capacity: usize,
    /// The classes before this go through one product, and any odd rest through another, since a product
    /// of odd size would copy all its logits.
    even_classes: usize,
    pub loss: Region,
    pub table: Region,
    /// For f16: the reciprocal of the gain, then the upstream gradient times the gain.
    pub gain: Region,
    /// Of the weight's and the bias's gradient, if those are narrower than their sums.
    sums: [Option<Matrix>; 2],
    /// The same for the odd rest, with room for whole granules: cuBLASLt can be 50 times slower without. The classes
    /// past the end get garbage.
    rest_sums: [Matrix; 2],
    /// Features, logits, their gradient, the features' gradient, and a row of ones.
    chunk: [Matrix; 5],
    pub products: Region,
    pub size: usize,
}

/// Where the products' tensors are in one run.
pub struct Places {
    pub features: Tensor,
    pub logits: Tensor,
    pub logit_gradient: Tensor,
    pub feature_gradient: Tensor,
    pub ones: Tensor,
    rest_sums: [Tensor; 2],
    /// Its gradients are where they are summed.
    pub layer: Parameters<Tensor>,
}

impl Layout {
    /// The one with the largest chunks within `limit`, or else the smallest. Products keep to their own preference.
    pub fn new<L: Projected>(
        problem: &Problem<L>,
        device: Device,
        loss_bytes: usize,
        for_products: Preference,
        limit: usize,
    ) -> Result<Self> {
        let with = |capacity, product_bytes| Self::with_sizes(problem, device, loss_bytes, capacity, product_bytes);
        let (rows, sample) = (problem.grid()[0] * problem.grid()[1], problem.sample_rows().max(1));
        let (least, fixed) = (sample.next_multiple_of(GRANULE), with(0, 0)?.size);
        let row_bytes = (with(TILE, 0)?.size - fixed) / TILE;
        let mut most = (CHUNK_BYTES / row_bytes).max(FULL_RATE_ROWS);
        loop {
            most = most.min(limit.saturating_sub(fixed) / row_bytes);
            let unit = if most >= 8 * TILE { TILE } else { GRANULE };
            most = (most / unit * unit).max(least);
            // Chunks of about equal size, so that the last is not a sliver.
            let samples = rows / sample;
            let even_share = samples.div_ceil(samples.div_ceil(most / sample).max(1)) * sample;
            let capacity =
                even_share.next_multiple_of(if even_share < rows { unit } else { GRANULE }).clamp(least, most);
            let layout = with(capacity, with(capacity, 0)?.product_bytes(problem, device, for_products)?)?;
            if layout.size <= limit || capacity == least {
                return Ok(layout);
            }
            most = capacity.saturating_sub((layout.size - limit).div_ceil(row_bytes)).max(capacity / 2);
        }
    }

    fn with_sizes<L: Projected>(
        problem: &Problem<L>,
        device: Device,
        loss_bytes: usize,
        capacity: usize,
        product_bytes: usize,
    ) -> Result<Self> {
        let (dtype, classes, hidden, [outer, inner]) =
            (problem.loss.dtype(), problem.classes(), problem.hidden, problem.grid());
        let (math, mut regions) = (dtype.math(), Regions::default());
        let places = if L::SAMPLES == Samples::Sequences { outer + 1 } else { 0 };
        let table = regions.add(&[usize::from(device != Device::Cpu), outer * inner + places, size_of::<i64>()])?;
        let gain = regions.add(&[usize::from(dtype == DType::F16), 2 + problem.loss.samples(), size_of::<f32>()])?;
        let (loss, products) = (regions.add(&[loss_bytes])?, regions.add(&[product_bytes])?);
        let mut matrix = |is_needed: bool, dtype: DType, rows: usize, columns: usize| -> Result<_> {
            let pitch = columns.next_multiple_of(PITCH / dtype.size());
            Ok(Matrix { region: regions.add(&[is_needed.into(), rows, pitch, dtype.size()])?, dtype, pitch })
        };
        let [of_weight, of_bias] = problem.layer.gradients;
        let sums = [(of_weight, classes, hidden), (of_bias, 1, classes)].map(|(gradient, rows, columns)| {
            gradient.filter(|it| it.dtype != math).map(|_| matrix(true, math, rows, columns)).transpose()
        });
        let ([weight_sums, bias_sums], logits) = (sums, matrix(true, dtype, capacity, classes)?);
        let chunk = [
            matrix(true, dtype, capacity, hidden)?,
            logits,
            if L::OVERWRITES { logits } else { matrix(problem.wants_gradient(), dtype, capacity, classes)? },
            matrix(problem.wants_input_gradient, math, capacity, hidden)?,
            matrix(of_bias.is_some(), dtype, 1, capacity)?,
        ];
        let is_odd = device != Device::Cpu && !classes.is_multiple_of(GRANULE);
        let even_classes = if is_odd { classes / TILE * TILE } else { classes };
        let rest_sums = [
            matrix(is_odd && of_weight.is_some(), math, TILE, hidden)?,
            matrix(is_odd && of_bias.is_some(), math, 1, TILE)?,
        ];
        Ok(Self {
            rest_sums,
            capacity,
            even_classes,
            loss,
            table,
            gain,
            sums: [weight_sums?, bias_sums?],
            chunk,
            products,
            size: regions.size(),
        })
    }

    /// What the products of a full chunk need. Smaller ones keep within it.
    fn product_bytes<L: Projected>(
        &self,
        problem: &Problem<L>,
        device: Device,
        preference: Preference,
    ) -> Result<usize> {
        let on_host = device == Device::Cpu;
        let layer = problem.layer.map(|storage| {
            let address = if storage.aligned { 0 } else { storage.dtype.size() };
            Tensor { address, dtype: storage.dtype, on_host, strides: storage.strides }
        });
        let places = self.places(layer, 0, on_host);
        let backward = |adds| self.backward(problem, &places, self.capacity, problem.wants_input_gradient, adds);
        let mut all = self.forward(problem, &places, self.capacity).chain(backward(false)).chain(backward(true));
        let to_race = if preference.tuned && !on_host { RACE_BYTES.min(preference.workspace_room()) } else { 0 };
        all.try_fold(to_race, |most, terms| Ok(terms.workspace_size(device, preference)?.max(most)))
    }

    pub fn places(&self, mut layer: Parameters<Tensor>, workspace: usize, on_host: bool) -> Places {
        let tensor = |Matrix { region, dtype, pitch }| Tensor {
            address: region.within(workspace),
            dtype,
            on_host,
            strides: [0, pitch, 1],
        };
        for (gradient, sums) in layer.gradients.iter_mut().zip(self.sums) {
            *gradient = gradient.map(|given| sums.map_or(given, tensor));
        }
        let [features, logits, logit_gradient, feature_gradient, ones] = self.chunk.map(tensor);
        Places {
            features,
            logits,
            logit_gradient,
            feature_gradient,
            ones,
            rest_sums: self.rest_sums.map(tensor),
            layer,
        }
    }

    /// The rows that the products of a chunk have. Those past its own are zero.
    pub fn padded(&self, rows: usize) -> usize {
        rows.next_multiple_of(TILE).min(self.capacity)
    }

    /// The first class and the number of them, for each product.
    fn class_parts(&self, classes: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        [(0, self.even_classes), (self.even_classes, classes - self.even_classes)].into_iter().filter(|part| part.1 > 0)
    }

    /// The products that give a chunk's logits.
    pub fn forward<L: Projected>(&self, problem: &Problem<L>, at: &Places, rows: usize) -> impl Iterator<Item = Terms> {
        self.class_parts(problem.classes()).map(move |(first, classes)| Terms {
            sizes: [rows, classes, problem.hidden],
            a: at.features,
            b: at.layer.weight.starting_at([0, first, 0]).swapping(1, 2),
            d: at.logits.starting_at([0, 0, first]),
            bias: at.layer.bias.map(|bias| bias.starting_at([0, 0, first])),
            adds: false,
        })
    }

    /// The products that take their gradient back. With `adds`, the layer's gradients already hold earlier chunks'.
    pub fn backward<L: Projected>(
        &self,
        problem: &Problem<L>,
        at: &Places,
        rows: usize,
        to_input: bool,
        adds: bool,
    ) -> impl Iterator<Item = Terms> {
        self.class_parts(problem.classes()).flat_map(move |(first, classes)| {
            let (hidden, gradient, [of_weight, of_bias]) =
                (problem.hidden, at.logit_gradient.starting_at([0, 0, first]), at.layer.gradients);
            let product = |sizes, a, b, d, adds| Terms { sizes, a, b, d, bias: None, adds };
            let weight = at.layer.weight.starting_at([0, first, 0]);
            let is_rest = first == self.even_classes;
            let summed = if is_rest { classes.next_multiple_of(GRANULE) } else { classes };
            let sums = |whole: Tensor, which: usize| if is_rest { at.rest_sums[which] } else { whole };
            [
                to_input.then(|| product([rows, hidden, classes], gradient, weight, at.feature_gradient, first > 0)),
                of_weight
                    .map(|d| product([summed, hidden, rows], gradient.swapping(1, 2), at.features, sums(d, 0), adds)),
                of_bias.map(|d| product([1, summed, rows], at.ones, gradient, sums(d, 1), adds)),
            ]
            .into_iter()
            .flatten()
        })
    }

    /// What puts the sums of any odd rest with the others.
    pub fn rest_copies<L: Projected>(&self, problem: &Problem<L>, at: &Places) -> impl Iterator<Item = Move> {
        let (first, [of_weight, of_bias]) = (self.even_classes, at.layer.gradients);
        let rest = problem.classes() - first;
        let copies = [
            of_weight.map(|to| Move::copy(at.rest_sums[0], to.starting_at([0, first, 0]), [rest, problem.hidden])),
            of_bias.map(|to| Move::copy(at.rest_sums[1], to.starting_at([0, 0, first]), [1, rest])),
        ];
        copies.into_iter().flatten()
    }
}

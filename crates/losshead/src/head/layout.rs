//! A head's workspace.

use super::places::{Part, Places};
use super::problem::{Parameters, Problem};
use super::{Projected, Samples};
use crate::tensor::Tensor;
use crate::workspace::{Region, Regions};
use crate::{DType, Device, Precision, Preference, Result};

/// Bytes for a chunk's rows, unless that is fewer than [`FULL_RATE_ROWS`]. Each chunk reads and writes the whole
/// gradient of the weight.
const CHUNK_BYTES: usize = 768 << 20;
const FULL_RATE_ROWS: usize = 1024;
/// Tensor cores want every size to be a multiple of this. cuBLASLt can be 50 times slower without.
const GRANULE: usize = 8;
/// On a GPU, rows and odd classes are cut at multiples of this, which also keeps the number of plans small.
const TILE: usize = 128;
/// Rows of a chunk start at whole cache lines.
const PITCH: usize = 128;
/// What cuBLASLt gets beyond the need of its favourite. Given only that, it picks another, which may not split a sum.
const SPARE_BYTES: usize = 33 << 20;
/// A weight of this many elements is copied in less time than three more products take to queue.
const SMALL_WEIGHT: usize = 4 << 20;
/// Terms in a product that take about 40 µs on tensor cores, and without them.
const BRIEF_TERMS: [usize; 2] = [1 << 33, 1 << 30];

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
    /// A chunk that is not full is padded to a multiple of this many rows.
    row_step: usize,
    /// The classes before this are read in place. The *rest* are read from a copy, padded with zeros to these sizes.
    even_classes: usize,
    rest_sizes: [usize; 2],
    pub loss: Region,
    pub table: Region,
    /// For f16: the reciprocal of the gain, then the upstream gradient times the gain.
    pub gain: Region,
    /// Of the weight's and the bias's gradient for the even classes, if those are narrower than their sums.
    sums: [Option<Matrix>; 2],
    rest: Parameters<Matrix>,
    /// Features, logits, their gradient, the features' gradient, and a row of ones.
    chunk: [Matrix; 5],
    pub products: Region,
    pub size: usize,
}

impl Layout {
    /// The one with the largest chunks within `limit`, or else the smallest. Products keep to their own preference.
    /// Unless it `pads`, they must deal with odd sizes themselves.
    pub fn new<L: Projected>(
        problem: &Problem<L>,
        device: Device,
        loss_bytes: usize,
        for_products: Preference,
        limit: usize,
        pads: bool,
    ) -> Result<Self> {
        let sizes = [problem.classes(), problem.hidden];
        let in_place =
            if pads && uses_tensor_cores(problem, device, for_products) { aligned_part(sizes) } else { sizes };
        let with = |capacity, product_bytes| {
            Self::with_sizes(problem, device, in_place, [loss_bytes, product_bytes], capacity)
        };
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
        [even_classes, depth]: [usize; 2],
        [loss_bytes, product_bytes]: [usize; 2],
        capacity: usize,
    ) -> Result<Self> {
        let (dtype, classes, hidden, [outer, inner]) =
            (problem.loss.dtype(), problem.classes(), problem.hidden, problem.grid());
        let rest_classes = (classes - even_classes).next_multiple_of(GRANULE);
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
        let sums = [(of_weight, even_classes, hidden), (of_bias, 1, even_classes)].map(|(gradient, rows, columns)| {
            gradient.filter(|it| it.dtype != math).map(|_| matrix(true, math, rows, columns)).transpose()
        });
        let ([weight_sums, bias_sums], logits) = (sums, matrix(true, dtype, capacity, classes)?);
        let chunk = [
            matrix(true, dtype, capacity, depth)?,
            logits,
            if L::OVERWRITES { logits } else { matrix(problem.wants_gradient(), dtype, capacity, classes)? },
            matrix(problem.wants_input_gradient, math, capacity, depth)?,
            matrix(of_bias.is_some(), dtype, 1, capacity)?,
        ];
        let mut of_rest = |is_there: bool, dtype, rows, columns| is_there.then(|| matrix(true, dtype, rows, columns));
        let rest = Parameters {
            bias: of_rest(problem.layer.bias.is_some(), dtype, 1, rest_classes).transpose()?,
            gradients: [
                of_rest(of_weight.is_some(), math, rest_classes, depth).transpose()?,
                of_rest(of_bias.is_some(), math, 1, rest_classes).transpose()?,
            ],
            weight: matrix(true, dtype, rest_classes, depth)?,
        };
        Ok(Self {
            capacity,
            row_step: if device == Device::Cpu { 1 } else { TILE },
            even_classes,
            rest_sizes: [rest_classes, depth],
            rest,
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
        let places = self.places(problem, layer, 0, on_host);
        let backward = |adds| places.backward(self.capacity, problem.wants_input_gradient, adds);
        let mut all = places.forward(self.capacity).chain(backward(false)).chain(backward(true));
        let most = all.try_fold(0, |most, terms| terms.workspace_size(device, preference).map(|it| it.max(most)))?;
        let spare = if on_host { 0 } else { SPARE_BYTES.min(preference.workspace_room().saturating_sub(most)) };
        Ok(most + spare)
    }

    /// There is one chunk, and dropping rows from it would save less than waiting for their labels costs.
    pub fn is_brief<L: Projected>(&self, problem: &Problem<L>, device: Device, for_products: Preference) -> bool {
        let rows = problem.grid()[0] * problem.grid()[1];
        let most_terms = BRIEF_TERMS[usize::from(!uses_tensor_cores(problem, device, for_products))];
        rows <= self.capacity && rows.saturating_mul(problem.classes()).saturating_mul(problem.hidden) <= most_terms
    }

    pub fn places<L: Projected>(
        &self,
        problem: &Problem<L>,
        layer: Parameters<Tensor>,
        workspace: usize,
        on_host: bool,
    ) -> Places {
        let tensor = |&Matrix { region, dtype, pitch }: &Matrix| Tensor {
            address: region.within(workspace),
            dtype,
            on_host,
            strides: [0, pitch, 1],
        };
        let gradients = [0, 1].map(|it| layer.gradients[it].map(|given| self.sums[it].as_ref().map_or(given, tensor)));
        let even = Parameters { gradients, ..layer };
        let mut rest = self.rest.map(tensor);
        rest.gradients = [0, 1].map(|it| layer.gradients[it].and(rest.gradients[it]));
        let [features, logits, logit_gradient, feature_gradient, ones] = self.chunk.each_ref().map(tensor);
        let ([padded, depth], first) = (self.rest_sizes, self.even_classes);
        let (classes, hidden) = (problem.classes(), problem.hidden);
        let parts = [
            Part { first: 0, classes: first, padded: first, layer: even },
            Part { first, classes: classes - first, padded, layer: rest },
        ];
        Places { features, logits, logit_gradient, feature_gradient, ones, hidden, depth, layer, parts }
    }

    /// The rows that the products of a chunk have. Those past its own are zero. A product of very few rows
    /// may need a workspace that a full chunk's does not.
    pub fn padded(&self, rows: usize) -> usize {
        rows.next_multiple_of(self.row_step).max(TILE).min(self.capacity)
    }
}

fn uses_tensor_cores<L: Projected>(problem: &Problem<L>, device: Device, for_products: Preference) -> bool {
    let dtype = problem.loss.dtype();
    device != Device::Cpu && (dtype.size() == 2 || (dtype, for_products.precision) == (DType::F32, Precision::Reduced))
}

/// The classes that tensor cores read in place, and the features with their padding.
fn aligned_part([classes, hidden]: [usize; 2]) -> [usize; 2] {
    let even_classes = match (classes % GRANULE, hidden % GRANULE) {
        (0, 0) => classes,
        (_, 0) if classes * hidden > SMALL_WEIGHT => classes / TILE * TILE,
        _ => 0,
    };
    [even_classes, hidden.next_multiple_of(GRANULE)]
}

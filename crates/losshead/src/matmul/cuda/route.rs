//! The steps that take a product through cuBLASLt. All of this is plain arithmetic.
//!
//! What the library cannot read, or reads slowly, is *staged*: copied to the workspace, aligned and
//! padded with zeros. What its epilogues cannot do, our own kernel does to its f32 or f64 sums.

use super::parameters::Matrix;
use crate::matmul::problem::{ALIGNMENT, Activation, BLOCK, Scaling, Storage};
use crate::matmul::product::{Factor, Operand, Product, Role};
use crate::workspace::Regions;
use crate::{DType, Result};

/// Staged rows start at whole cache lines.
const PITCH: usize = 128;
/// What the blocks of scales along `k` must be a multiple of.
const SCALES_IN_VECTOR: usize = ALIGNMENT / size_of::<f32>();
/// What `m` and `n` are padded to with blocks of scales. The manual asks for 4, and some kernels for 8.
const BLOCK_SCALED_ROWS: usize = 8;

/// Copies a tensor of `size` into one of `padded`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub from: Operand,
    pub size: [usize; 3],
    pub to: Operand,
    pub padded: [usize; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    ClearAmax(Operand),
    Copy(Transfer),
    Multiply(Product),
    /// The sums are absent if `k` is zero.
    Finish(Product, Option<Operand>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tactic {
    /// Stage whatever is not aligned.
    pub aligns: bool,
    /// The library's epilogue gives D.
    pub fuses: bool,
    /// Take this many columns at a time, a multiple of [`BLOCK`], and odd ones at the end by themselves.
    pub width: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub steps: Vec<Step>,
    pub fuses: bool,
    pub staged_bytes: usize,
    /// Those of them that all parts share.
    pub shared_bytes: usize,
}

impl Route {
    /// For a product with no terms or no elements.
    pub fn without_sums(product: &Product) -> Self {
        let finish = (!product.shape.contains(&0)).then_some(Step::Finish(*product, None));
        Self {
            steps: product.amax.map(Step::ClearAmax).into_iter().chain(finish).collect(),
            fuses: false,
            staged_bytes: 0,
            shared_bytes: 0,
        }
    }

    pub fn new(product: &Product, tactic: Tactic) -> Result<Self> {
        let route = Self { steps: Vec::new(), fuses: tactic.fuses, staged_bytes: 0, shared_bytes: 0 };
        let mut builder = Builder { tactic, route, regions: Regions::default() };
        builder.build(product)?;
        Ok(builder.route)
    }
}

struct Builder {
    tactic: Tactic,
    route: Route,
    regions: Regions,
}

impl Builder {
    fn build(&mut self, product: &Product) -> Result {
        let ([batch, m, n], Tactic { aligns, fuses, width }) = (product.shape, self.tactic);
        let in_vector = |dtype: DType| if aligns { ALIGNMENT / dtype.size() } else { 1 };
        let input = product.a.elements.dtype();
        let k = product.k.next_multiple_of(in_vector(input));
        let least = if product.has_blocks() { BLOCK_SCALED_ROWS } else { 1 };
        let rows = m.next_multiple_of(if stays_transposed(product.a.elements) { in_vector(input) } else { least });
        let narrowest = if fuses { product.d.dtype() } else { product.math() };
        let granule = in_vector(narrowest).max(if input.is_fp8() { least } else { in_vector(input) });

        self.route.steps.extend(product.amax.filter(|_| !fuses).map(Step::ClearAmax));
        let a = self.factor(product, product.a, [batch, m, product.k], [rows, k])?;
        let d_scale = product.d_scale.filter(|_| fuses).map(|scale| self.dense(scale, [1; 3], [1; 2])).transpose()?;
        let even = if width.is_none() || n.is_multiple_of(granule) { n } else { n / BLOCK * BLOCK };
        let ends = (1..).map(|part| part * width.unwrap_or(n)).take_while(|&end| end < even).chain([even, n]);
        // Parts run one after another, so each reuses the memory of the one before.
        let (shared, mut start) = (self.regions, 0);
        self.route.shared_bytes = shared.end();
        for end in ends {
            if end > start {
                self.regions = shared;
                let part = product.part([0..batch, 0..m, start..end]);
                let shape = [batch, rows, (end - start).next_multiple_of(granule)];
                self.part(&part, Product { shape, k, a, d_scale, ..part })?;
                start = end;
            }
        }
        Ok(())
    }

    /// `call` has the padded sizes, and A as the library will read it.
    fn part(&mut self, part: &Product, mut call: Product) -> Result {
        let ([batch, _, n], [_, rows, columns]) = (part.shape, call.shape);
        call.w = self.factor(part, part.w, [batch, n, part.k], [columns, call.k])?;
        let last = if self.tactic.fuses {
            call.bias = part.bias.map(|bias| self.dense(bias, [batch, 1, n], [1, columns])).transpose()?;
            let is_direct = self.is_usable(part.d, part.shape, call.shape);
            // To add in place, the library may round the product to D's type first.
            let rounds_twice = |c: Operand| is_direct && c.role == Role::D && c.dtype() != part.math();
            if let Some(c) = part.c.filter(|&c| rounds_twice(c) || !self.is_usable(c, part.shape, call.shape)) {
                call.c = Some(self.stage(c, part.shape, [rows, columns], PITCH)?);
            }
            if is_direct {
                None
            } else {
                call.d = self.allocate(part.d.dtype(), call.shape, PITCH)?;
                Some(Step::Copy(Transfer { from: call.d, size: part.shape, to: part.d, padded: part.shape }))
            }
        } else {
            // Without a C in place to keep, sums of D's own type can be finished where they are.
            let is_direct = part.c.is_none_or(|c| c.role != Role::D)
                && part.d.dtype() == part.math()
                && self.is_usable(part.d, part.shape, call.shape);
            let d = if is_direct { part.d } else { self.allocate(part.math(), call.shape, PITCH)? };
            call = Product { c: None, bias: None, d, amax: None, activation: Activation::Identity, ..call };
            Some(Step::Finish(*part, Some(d)))
        };
        self.route.steps.extend([Step::Multiply(call)].into_iter().chain(last));
        Ok(())
    }

    fn is_usable(&self, operand: Operand, size: [usize; 3], padded: [usize; 3]) -> bool {
        size == padded && Matrix::of(operand, size).is_some_and(|matrix| !self.tactic.aligns || matrix.is_aligned())
    }

    fn factor(&mut self, product: &Product, factor: Factor, size: [usize; 3], [rows, k]: [usize; 2]) -> Result<Factor> {
        let (elements, padded) = (factor.elements, [size[0], rows, k]);
        let is_usable = |(matrix, _): (Matrix, _)| size == padded && (!self.tactic.aligns || matrix.is_aligned());
        let elements = if Matrix::of_factor(elements, size).is_some_and(is_usable) {
            elements
        } else if stays_transposed(elements) {
            self.stage(elements.transposed(), transposed(size), [k, rows], PITCH)?.transposed()
        } else {
            self.stage(elements, size, [rows, k], PITCH)?
        };
        let scale = factor.scale.filter(|_| self.tactic.fuses || product.has_blocks());
        Ok(Factor { elements, scale: scale.map(|scale| self.scales(product, scale, size, rows)).transpose()? })
    }

    /// The library wants both factors' scales to be of one kind, so the coarser are repeated.
    fn scales(
        &mut self,
        product: &Product,
        (scaling, scales): (Scaling, Operand),
        size: [usize; 3],
        rows: usize,
    ) -> Result<(Scaling, Operand)> {
        if scaling == Scaling::Blocks128x128 {
            let size @ [_, down, blocks] = scaling.shape(size);
            return Ok((scaling, self.dense(scales, size, [down, blocks.next_multiple_of(SCALES_IN_VECTOR)])?));
        }
        let scaling = match [product.a.scaling(), product.w.scaling()] {
            _ if product.has_blocks() => Scaling::Blocks1x128,
            both if both.contains(&Some(Scaling::Row)) => Scaling::Row,
            _ => return Ok((scaling, self.dense(scales, [1; 3], [1; 2])?)),
        };
        let size = transposed(scaling.shape(size));
        Ok((scaling, self.dense(scales.transposed(), size, [size[1], rows])?.transposed()))
    }

    /// For a bias or scales, which have no leading dimension and must be aligned.
    fn dense(&mut self, operand: Operand, size: [usize; 3], [rows, columns]: [usize; 2]) -> Result<Operand> {
        let is_dense = |matrix: Matrix| matrix.leading == columns && matrix.alignment == ALIGNMENT;
        if size[1..] == [rows, columns] && Matrix::of(operand, size).is_some_and(is_dense) {
            return Ok(operand);
        }
        self.stage(operand, size, [rows, columns], ALIGNMENT)
    }

    /// What the batch shares is copied once.
    fn stage(
        &mut self,
        from: Operand,
        mut size: [usize; 3],
        [rows, columns]: [usize; 2],
        pitch: usize,
    ) -> Result<Operand> {
        if from.storage.strides[0] == 0 {
            size[0] = 1;
        }
        let padded = [size[0], rows, columns];
        let to = self.allocate(from.dtype(), padded, pitch)?;
        self.route.steps.push(Step::Copy(Transfer { from, size, to, padded }));
        Ok(to)
    }

    /// Rows shorter than the pitch are only rounded up to whole vectors.
    fn allocate(&mut self, dtype: DType, [batch, rows, columns]: [usize; 3], pitch: usize) -> Result<Operand> {
        let bytes = columns * dtype.size();
        let row = bytes.next_multiple_of(if bytes < pitch { ALIGNMENT } else { pitch }) / dtype.size();
        let offset = self.regions.add(&[batch, rows, row, dtype.size()])?.within(0);
        self.route.staged_bytes = self.route.staged_bytes.max(self.regions.end());
        let stride = |size, stride| if size > 1 { stride } else { 0 };
        let storage = Storage::new(dtype, [stride(batch, rows * row), stride(rows, row), 1]);
        Ok(Operand { role: Role::Workspace, offset, storage })
    }
}

/// Whether a factor is dense along its rows' index, and the library can read it so.
fn stays_transposed(factor: Operand) -> bool {
    factor.storage.strides[1] == 1 && !factor.dtype().is_fp8()
}

pub fn transposed([batch, rows, columns]: [usize; 3]) -> [usize; 3] {
    [batch, columns, rows]
}

//! A problem in the form that the back ends work on: `D = A W^T`, where both factors are
//! `[batch, rows, k]`. It can be transposed and cut into parts before any address is known.

use super::problem::{ALIGNMENT, Activation, Addend, BLOCK, Problem, Scaling, Storage};
use crate::DType;
use crate::tensor::Tensor;
use std::ops::Range;

/// The memory that a run is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    A,
    B,
    C,
    D,
    Bias,
    AScale,
    BScale,
    DScale,
    Amax,
    Workspace,
}

impl Role {
    pub const COUNT: usize = Self::Workspace as usize + 1;
}

/// What may change from one run of a plan to the next.
#[derive(Clone, Copy)]
pub struct Values {
    pub addresses: [usize; Role::COUNT],
    pub alpha: f64,
    /// Zero without C.
    pub beta: f64,
}

/// A tensor at some offset into a role's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    pub role: Role,
    pub offset: usize,
    pub storage: Storage,
}

impl Operand {
    fn new(role: Role, storage: Storage) -> Self {
        Self { role, offset: 0, storage }
    }

    pub fn dtype(self) -> DType {
        self.storage.dtype
    }

    pub fn transposed(self) -> Self {
        Self { storage: self.storage.transposed(), ..self }
    }

    pub fn starting_at(mut self, index: [usize; 3]) -> Self {
        let elements: usize = index.iter().zip(self.storage.strides).map(|(at, stride)| at * stride).sum();
        self.offset += elements * self.dtype().size();
        self.storage.aligned &= self.offset.is_multiple_of(ALIGNMENT);
        self
    }

    pub fn address(self, values: &Values) -> usize {
        values.addresses[self.role as usize] + self.offset
    }

    /// Whether it is on the host is for the back end to know.
    pub fn tensor(self, values: &Values) -> Tensor {
        Tensor { address: self.address(values), dtype: self.dtype(), on_host: false, strides: self.storage.strides }
    }

    /// The same elements as one matrix, if each matrix of `rows` rows starts where the last ended.
    fn stacked(mut self, rows: usize) -> Option<Self> {
        let [matrix, row, column] = self.storage.strides;
        self.storage.strides = [0, if rows == 1 { matrix } else { row }, column];
        (rows == 1 || row.checked_mul(rows) == Some(matrix)).then_some(self)
    }
}

/// A or W.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Factor {
    pub elements: Operand,
    pub scale: Option<(Scaling, Operand)>,
}

impl Factor {
    pub fn scaling(&self) -> Option<Scaling> {
        Some(self.scale?.0)
    }

    /// With blocks of scales, `row` must start one.
    fn starting_at(self, matrix: usize, row: usize) -> Self {
        let scales = |(scaling, scales): (Scaling, Operand)| {
            let row = if scaling == Scaling::Blocks128x128 { row / BLOCK } else { row };
            (scaling, scales.starting_at([matrix, row, 0]))
        };
        Self { elements: self.elements.starting_at([matrix, row, 0]), scale: self.scale.map(scales) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Product {
    /// `[batch, m, n]`: the shape of `d`, `c` and `bias`.
    pub shape: [usize; 3],
    pub k: usize,
    pub a: Factor,
    pub w: Factor,
    pub c: Option<Operand>,
    pub bias: Option<Operand>,
    pub d: Operand,
    pub d_scale: Option<Operand>,
    pub amax: Option<Operand>,
    pub activation: Activation,
}

impl Product {
    /// With as few matrices as can be, and with D's rows dense if its rows or its columns are.
    pub fn of(problem: &Problem) -> Self {
        let a_scale = problem.a_scale.map(|(scaling, storage)| (scaling, Operand::new(Role::AScale, storage)));
        let w_scale =
            problem.b_scale.map(|(scaling, storage)| (scaling, Operand::new(Role::BScale, storage.transposed())));
        let product = Self {
            shape: [problem.batch, problem.m, problem.n],
            k: problem.k,
            a: Factor { elements: Operand::new(Role::A, problem.a), scale: a_scale },
            w: Factor { elements: Operand::new(Role::B, problem.b.transposed()), scale: w_scale },
            c: problem.c.map(|c| match c {
                Addend::InPlace => Operand::new(Role::D, problem.d),
                Addend::Separate(storage) => Operand::new(Role::C, storage),
            }),
            bias: problem.bias.map(|storage| Operand::new(Role::Bias, storage)),
            d: Operand::new(Role::D, problem.d),
            d_scale: problem.d_scale.map(|storage| Operand::new(Role::DScale, storage)),
            amax: problem.amax.map(|storage| Operand::new(Role::Amax, storage)),
            activation: problem.activation,
        };
        let product = product.stacked().unwrap_or(product);
        let [_, row, column] = product.d.storage.strides;
        if row == 1 && column > 1 { product.transposed() } else { product }
    }

    /// A batch that shares W is one tall product.
    fn stacked(self) -> Option<Self> {
        let [batch, m, n] = self.shape;
        let is_shared = |operand: Operand| operand.storage.strides[0] == 0;
        if batch < 2 || !is_shared(self.w.elements) || !self.w.scale.is_none_or(|(_, scales)| is_shared(scales)) {
            return None;
        }
        let stacked = |operand: Option<Operand>| operand.map_or(Some(None), |operand| operand.stacked(m).map(Some));
        let scale = match self.a.scale {
            Some((Scaling::Blocks128x128, _)) => return None,
            Some((scaling, scales)) => Some((scaling, scales.stacked(m)?)),
            None => None,
        };
        let a = Factor { elements: self.a.elements.stacked(m)?, scale };
        let (c, bias, d) = (stacked(self.c)?, stacked(self.bias)?, self.d.stacked(m)?);
        Some(Self { shape: [1, batch * m, n], a, c, bias, d, ..self })
    }

    fn transposed(self) -> Self {
        let [batch, m, n] = self.shape;
        let (c, bias) = (self.c.map(Operand::transposed), self.bias.map(Operand::transposed));
        Self { shape: [batch, n, m], a: self.w, w: self.a, c, bias, d: self.d.transposed(), ..self }
    }

    /// The product that gives a part of D. With blocks of scales, its rows and columns must start them.
    pub fn part(&self, [matrices, rows, columns]: [Range<usize>; 3]) -> Self {
        let start = |operand: Operand| operand.starting_at([matrices.start, rows.start, columns.start]);
        Self {
            shape: [matrices.len(), rows.len(), columns.len()],
            a: self.a.starting_at(matrices.start, rows.start),
            w: self.w.starting_at(matrices.start, columns.start),
            c: self.c.map(start),
            bias: self.bias.map(start),
            d: start(self.d),
            ..*self
        }
    }

    /// The type that terms are summed in.
    pub fn math(&self) -> DType {
        self.a.elements.dtype().math()
    }

    /// Whether scales change along `k`, so that they must be applied before the sum.
    pub fn has_blocks(&self) -> bool {
        [self.a, self.w].iter().any(|factor| factor.scaling().is_some_and(Scaling::has_blocks))
    }

    /// The scales that can be applied after the sum, spread over D's shape.
    pub fn outer_scales(&self) -> [Option<Operand>; 2] {
        let scales = |factor: Factor| factor.scale.filter(|_| !self.has_blocks()).map(|(_, scales)| scales);
        [scales(self.a), scales(self.w).map(Operand::transposed)]
    }
}

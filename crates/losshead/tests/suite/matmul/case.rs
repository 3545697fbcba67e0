//! A product with its values and layouts, and its tensors on a device.

use super::{Buffer, Order, Rig, rounded};
use losshead::matmul::{Activation, Addend, BLOCK, Operands, Plan, Problem, Scaling, multiply};
use losshead::{DType, Precision, Preference, Result, Stream, View, ViewMut};
use rand::prelude::*;
use rand_distr::StandardNormal;

/// How one operand is stored.
#[derive(Clone, Copy, Debug)]
pub struct Term {
    pub dtype: DType,
    pub order: Order,
    /// The order is that of its transpose.
    pub transposed: bool,
    /// The batch has one matrix of it.
    pub shared: bool,
}

impl Term {
    pub const fn dense(dtype: DType) -> Self {
        Self { dtype, order: Order::TimeMajor, transposed: false, shared: false }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub seed: u64,
    /// Batch, m, n, k.
    pub sizes: [usize; 4],
    pub a: Term,
    pub b: Term,
    pub d: Term,
    pub c: Option<Term>,
    /// C is D, whatever `c` says of its storage.
    pub in_place: bool,
    pub bias: Option<Term>,
    pub scales: [Option<(Scaling, Term)>; 2],
    pub d_scale: Option<f64>,
    pub amax: bool,
    /// D's scale and the amax are one element into their buffers.
    pub offset_scalars: bool,
    pub alpha: f64,
    pub beta: f64,
    pub activation: Activation,
    pub precision: Precision,
    pub workspace_limit: Option<usize>,
}

/// An operand's values, in row-major order, and how they are stored.
#[derive(Clone)]
pub struct Matrix {
    pub term: Term,
    pub shape: [usize; 3],
    pub values: Vec<f64>,
}

impl Matrix {
    pub fn at(&self, [matrix, row, column]: [usize; 3]) -> f64 {
        let [matrices, rows, columns] = self.shape;
        self.values[(matrix % matrices * rows + row) * columns + column]
    }

    fn stored_shape(&self) -> [usize; 3] {
        let [matrices, rows, columns] = self.shape;
        if self.term.transposed { [matrices, columns, rows] } else { self.shape }
    }

    /// Row-major values of this shape, in the order of its transpose if the term is transposed.
    fn reordered(&self, [_, rows, columns]: [usize; 3], values: Vec<f64>) -> Vec<f64> {
        let source = |at: usize| at / (rows * columns) * rows * columns + at % rows * columns + at / rows % columns;
        if self.term.transposed { (0..values.len()).map(|at| values[source(at)]).collect() } else { values }
    }

    /// The first element and the strides.
    fn place(&self) -> (usize, [usize; 3]) {
        let (first, [matrix, row, column], _) = self.term.order.place(self.stored_shape());
        (first, if self.term.transposed { [matrix, column, row] } else { [matrix, row, column] })
    }

    /// With NaN in an input's gaps, and a mark in an output's.
    pub fn load(self, rig: &Rig, is_output: bool) -> Placed {
        let (order, shape, values) =
            (self.term.order, self.stored_shape(), self.reordered(self.shape, self.values.clone()));
        let stored = if is_output { order.marked(shape, values) } else { order.spread(shape, values, f64::NAN) };
        Placed { buffer: Buffer::floats(rig.cudarc.as_ref(), self.term.dtype, &stored), matrix: self }
    }
}

pub struct Placed {
    pub matrix: Matrix,
    buffer: Buffer,
}

impl Placed {
    pub fn view(&self) -> View<'_> {
        let (first, strides) = self.matrix.place();
        self.buffer.view(first).strided(self.matrix.shape, strides)
    }

    /// For a shape of `[batch, 1, length]` or `[batch, length, 1]`.
    fn vectors(&self, axis: usize) -> View<'_> {
        let ((first, strides), shape) = (self.matrix.place(), self.matrix.shape);
        self.buffer.view(first).strided([shape[0], shape[axis]], [strides[0], strides[axis]])
    }

    fn scales(&self, scaling: Scaling, axis: usize) -> (Scaling, View<'_>) {
        let view = match scaling {
            Scaling::Tensor => self.view().shaped([1]),
            Scaling::Row => self.vectors(axis),
            _ => self.view(),
        };
        (scaling, view)
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let (first, strides) = self.matrix.place();
        self.buffer.view_mut(first).strided(self.matrix.shape, strides)
    }

    #[track_caller]
    pub fn written(&self) -> Vec<f64> {
        let shape = self.matrix.stored_shape();
        self.matrix.reordered(shape, self.matrix.term.order.written(shape, self.buffer.values()))
    }
}

impl Case {
    /// Dense inputs and an `[n, k]` weight. FP8 gives bf16.
    pub fn linear(dtype: DType, [m, n, k]: [usize; 3]) -> Self {
        Self {
            seed: 0,
            sizes: [1, m, n, k],
            a: Term::dense(dtype),
            b: Term { transposed: true, ..Term::dense(dtype) },
            d: Term::dense(if dtype.size() == 1 { DType::Bf16 } else { dtype }),
            c: None,
            in_place: false,
            bias: None,
            scales: [None; 2],
            d_scale: None,
            amax: false,
            offset_scalars: false,
            alpha: 1.0,
            beta: 1.0,
            activation: Activation::Identity,
            precision: Precision::Full,
            workspace_limit: None,
        }
    }

    /// A bias of D's type, or of bf16 if that is FP8.
    pub fn with_bias(self) -> Self {
        let dtype = if self.d.dtype.size() == 1 { DType::Bf16 } else { self.d.dtype };
        Self { bias: Some(Term { shared: true, ..Term::dense(dtype) }), ..self }
    }

    pub fn with_scales(self, scalings: [Scaling; 2]) -> Self {
        Self { scales: scalings.map(|scaling| Some((scaling, Term::dense(DType::F32)))), ..self }
    }

    /// With normal values.
    pub fn load(&self, rig: &Rig) -> Loaded {
        let mut rng = SmallRng::seed_from_u64(self.seed);
        self.load_with(rig, |name, _| {
            if name.ends_with("scale") { rng.random_range(0.05..0.5) } else { rng.sample(StandardNormal) }
        })
    }

    /// `value(name, index)` gives each element, by its place in row-major order.
    pub fn load_with(&self, rig: &Rig, mut value: impl FnMut(&str, usize) -> f64) -> Loaded {
        let [batch, m, n, k] = self.sizes;
        let mut make = |name, term: Term, [rows, columns]: [usize; 2]| {
            let shape = [if term.shared { 1 } else { batch }, rows, columns];
            let is_unread = (name == "d" && !(self.in_place && self.beta != 0.0)) || (name == "c" && self.beta == 0.0);
            let element = |at| if is_unread { f64::NAN } else { rounded(term.dtype, value(name, at)) };
            Matrix { term, shape, values: (0..shape.iter().product()).map(element).collect() }.load(rig, name == "d")
        };
        let (a, b, d) =
            (make("a", self.a, [m, k]), make("b", self.b, [k, n]), make("d", Term { shared: false, ..self.d }, [m, n]));
        let c = self.c.filter(|_| !self.in_place).map(|term| make("c", term, [m, n]));
        let bias = self.bias.map(|term| make("bias", term, [1, n]));
        let scales = [("a_scale", m, self.scales[0]), ("b_scale", n, self.scales[1])].map(|(name, rows, scale)| {
            let (scaling, term) = scale?;
            let [down, across] = block(scaling);
            let size = [
                if down == usize::MAX { 1 } else { rows.div_ceil(down) },
                if across == usize::MAX { 1 } else { k.div_ceil(across) },
            ];
            let term = Term { shared: term.shared || scaling == Scaling::Tensor, ..term };
            Some(make(name, term, if name == "a_scale" { size } else { [size[1], size[0]] }))
        });
        let scalar =
            |value| Buffer::floats(rig.cudarc.as_ref(), DType::F32, &[value; 2][..=usize::from(self.offset_scalars)]);
        Loaded {
            case: *self,
            a,
            b,
            c,
            d,
            bias,
            scales,
            d_scale: self.d_scale.map(scalar),
            amax: self.amax.then(|| scalar(1e30)),
        }
    }
}

/// The rows and the terms that share a scale.
pub fn block(scaling: Scaling) -> [usize; 2] {
    match scaling {
        Scaling::Tensor => [usize::MAX; 2],
        Scaling::Row => [1, usize::MAX],
        Scaling::Blocks1x128 => [1, BLOCK],
        _ => [BLOCK; 2],
    }
}

pub struct Loaded {
    pub case: Case,
    pub a: Placed,
    pub b: Placed,
    pub c: Option<Placed>,
    pub d: Placed,
    pub bias: Option<Placed>,
    pub scales: [Option<Placed>; 2],
    d_scale: Option<Buffer>,
    amax: Option<Buffer>,
}

impl Loaded {
    pub fn operands(&mut self) -> Operands<'_> {
        let (case, first) = (self.case, usize::from(self.case.offset_scalars));
        let mut it = Operands::new(self.a.view(), self.b.view(), self.d.view_mut());
        it.c = if case.in_place { Some(Addend::InPlace) } else { self.c.as_ref().map(|c| Addend::Separate(c.view())) };
        it.bias = self.bias.as_ref().map(|bias| bias.vectors(2));
        [it.a_scale, it.b_scale] =
            [0, 1].map(|side| Some(self.scales[side].as_ref()?.scales(case.scales[side]?.0, side + 1)));
        it.d_scale = self.d_scale.as_ref().map(|scale| scale.view(first));
        it.amax = self.amax.as_mut().map(|amax| amax.view_mut(first));
        (it.alpha, it.beta, it.activation) = (case.alpha, case.beta, case.activation);
        it
    }

    fn preference(&self, rig: &Rig) -> Preference {
        let mut preference = rig.preference.with_precision(self.case.precision);
        preference.workspace_limit = self.case.workspace_limit;
        preference
    }

    pub fn plan(&mut self, rig: &Rig) -> Result<Plan> {
        Plan::new(Problem::of(&mut self.operands(), &rig.stream)?, rig.stream.device(), self.preference(rig))
    }

    pub fn run(&mut self, plan: &Plan, rig: &Rig) -> Result {
        self.run_in(plan, &mut Buffer::workspace(rig.cudarc.as_ref(), plan.workspace_size()), &rig.stream)
    }

    pub fn run_in(&mut self, plan: &Plan, workspace: &mut Buffer, stream: &Stream) -> Result {
        plan.run(&mut self.operands(), workspace.view_mut(1), stream)
    }

    pub fn easy(&mut self, rig: &Rig) -> Result {
        let preference = self.preference(rig);
        multiply(&mut self.operands(), preference, &rig.stream)
    }

    /// Plans, runs and returns D.
    #[track_caller]
    pub fn result(&mut self, rig: &Rig) -> Vec<f64> {
        let plan = self.plan(rig).unwrap();
        self.run(&plan, rig).unwrap();
        self.d.written()
    }

    pub fn amax(&self) -> Option<f64> {
        self.amax.as_ref()?.values().pop()
    }
}

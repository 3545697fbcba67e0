//! A product's tensors, and the checks that every run passes.

use super::problem::{Activation, Addend, Problem, Scaling, Storage};
use super::product::{Role, Values};
use crate::tensor::{Bound, Wanted};
use crate::{DType, Error, Result, Stream, View, ViewMut};

/// The terms of `D = d_scale * activation(alpha * A B + beta * C + bias)`, all on one device.
///
/// D may have a leading batch dimension. Any other operand that lacks it is shared by the batch.
#[derive(Debug)]
#[non_exhaustive]
pub struct Operands<'a> {
    /// `[m, k]`.
    pub a: View<'a>,
    /// `[k, n]`.
    pub b: View<'a>,
    /// `[m, n]`.
    pub d: ViewMut<'a>,
    /// `[m, n]`. It has no effect if `beta` is zero, even where it is NaN.
    pub c: Option<Addend<View<'a>>>,
    /// `[n]`.
    pub bias: Option<View<'a>>,
    /// One at first.
    pub alpha: f64,
    /// One at first.
    pub beta: f64,
    /// The identity at first.
    pub activation: Activation,
    /// The f32 scales of an FP8 A.
    pub a_scale: Option<(Scaling, View<'a>)>,
    /// The f32 scales of an FP8 B.
    pub b_scale: Option<(Scaling, View<'a>)>,
    /// One f32 that an FP8 D is multiplied by before it is rounded.
    pub d_scale: Option<View<'a>>,
    /// One f32 that receives the greatest magnitude in D, before `d_scale` and rounding.
    pub amax: Option<ViewMut<'a>>,
}

/// Operands whose addresses are fixed for one run.
pub(super) struct Call<'a> {
    pub problem: Problem,
    pub values: Values,
    _guards: [Option<Bound<'a>>; Role::COUNT],
}

impl Problem {
    /// The problem that fits these tensors. It only looks at them; cudarc's buffers need the stream for that.
    pub fn of(operands: &mut Operands, stream: &Stream) -> Result<Self> {
        operands.bind(stream)?.problem.checked()
    }
}

impl<'a> Operands<'a> {
    /// `D = A B`. The other fields add to that.
    pub fn new(a: View<'a>, b: View<'a>, d: ViewMut<'a>) -> Self {
        Self {
            a,
            b,
            d,
            c: None,
            bias: None,
            alpha: 1.0,
            beta: 1.0,
            activation: Activation::Identity,
            a_scale: None,
            b_scale: None,
            d_scale: None,
            amax: None,
        }
    }

    pub(super) fn bind<'s>(&'s mut self, stream: &'s Stream) -> Result<Call<'s>> {
        let (batch, m, n) = match *self.d.shape() {
            [n] => (1, 1, n),
            [m, n] => (1, m, n),
            [batch, m, n] => (batch, m, n),
            _ => return Err(Error::invalid("d", "shape []", "[m, n] or [batch, m, n]")),
        };
        let k = self.a.shape().last().copied().unwrap_or(1);
        let mut binder = Binder { stream, batch, guards: Default::default() };

        let a = binder.matrix(Role::A, "a", self.a, [m, k])?;
        let b = binder.matrix(Role::B, "b", self.b, [k, n])?;
        let dtype = [self.d.dtype()];
        let d = binder.keep(Role::D, self.d.reborrow().bind(Wanted::new("d", &dtype, &[batch, m, n]), stream)?);
        let c = match self.c {
            Some(Addend::Separate(view)) => Some(Addend::Separate(binder.matrix(Role::C, "c", view, [m, n])?)),
            Some(Addend::InPlace) => Some(Addend::InPlace),
            None => None,
        };
        let bias = self.bias.map(|view| binder.vector(Role::Bias, "bias", view, n)).transpose()?;
        let a_scale = self.a_scale.map(|scale| binder.scales(Role::AScale, "a_scale", scale, [m, k])).transpose()?;
        let b_scale = self.b_scale.map(|scale| binder.scales(Role::BScale, "b_scale", scale, [n, k])).transpose()?;
        let scalar = |name| Wanted::new(name, &[DType::F32], &[]);
        let d_scale = self.d_scale.map(|view| view.bind(scalar("d_scale"), stream)).transpose()?;
        let amax = self.amax.as_mut().map(|view| view.reborrow().bind(scalar("amax"), stream)).transpose()?;
        let d_scale = d_scale.map(|bound| binder.keep(Role::DScale, bound));
        let (amax, activation) = (amax.map(|bound| binder.keep(Role::Amax, bound)), self.activation);

        let guards = binder.guards;
        let addresses = guards.each_ref().map(|it| it.as_ref().map_or(0, |it| it.tensor.address));
        Ok(Call {
            problem: Problem { batch, m, n, k, a, b, c, d, bias, a_scale, b_scale, d_scale, amax, activation },
            values: Values { addresses, alpha: self.alpha, beta: if c.is_some() { self.beta } else { 0.0 } },
            _guards: guards,
        })
    }
}

struct Binder<'s> {
    stream: &'s Stream,
    batch: usize,
    guards: [Option<Bound<'s>>; Role::COUNT],
}

impl<'s> Binder<'s> {
    fn keep(&mut self, role: Role, bound: Bound<'s>) -> Storage {
        Storage::of(self.guards[role as usize].insert(bound).tensor)
    }

    /// Binds a view of `shape`, whose first dimension is the batch. Types are the problem's to check.
    fn batched<const RANK: usize>(
        &mut self,
        role: Role,
        name: &'static str,
        view: View<'s>,
        mut shape: [usize; RANK],
    ) -> Result<Storage> {
        if view.shape().len() < RANK || view.shape()[0] == 1 {
            shape[0] = 1;
        }
        let storage = self.keep(role, view.bind(Wanted::new(name, &[view.dtype()], &shape), self.stream)?);
        Ok(if self.batch == 0 { Storage { strides: [0; 3], ..storage } } else { storage })
    }

    fn matrix(&mut self, role: Role, name: &'static str, view: View<'s>, size: [usize; 2]) -> Result<Storage> {
        self.batched(role, name, view, [self.batch, size[0], size[1]])
    }

    /// Seen as `[batch, 1, length]`.
    fn vector(&mut self, role: Role, name: &'static str, view: View<'s>, length: usize) -> Result<Storage> {
        let storage = self.batched(role, name, view, [self.batch, length])?;
        Ok(Storage { strides: [storage.strides[0], 0, storage.strides[1]], ..storage })
    }

    fn scales(
        &mut self,
        role: Role,
        name: &'static str,
        (scaling, view): (Scaling, View<'s>),
        [rows, k]: [usize; 2],
    ) -> Result<(Scaling, Storage)> {
        let [_, rows, blocks] = scaling.shape([self.batch, rows, k]);
        let storage = match (scaling, role) {
            (Scaling::Tensor, _) => self.keep(role, view.bind(Wanted::new(name, &[view.dtype()], &[]), self.stream)?),
            (Scaling::Row, Role::AScale) => self.vector(role, name, view, rows)?.transposed(),
            (Scaling::Row, _) => self.vector(role, name, view, rows)?,
            (_, Role::AScale) => self.matrix(role, name, view, [rows, blocks])?,
            _ => self.matrix(role, name, view, [blocks, rows])?,
        };
        Ok((scaling, storage))
    }
}

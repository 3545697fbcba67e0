//! What a product computes, and how its operands lie in memory.

use crate::plan::check_limit;
use crate::tensor::{Layout, Tensor};
use crate::{DType, Error, Result};
use std::fmt::Debug;

/// The most that `m`, `n` or `k` may be, each times the batch.
pub const MAX_SIZE: usize = 1 << 30;
/// The side of a block of scales.
pub const BLOCK: usize = 128;
/// Bytes that tensor cores want addresses and rows to be a multiple of.
pub(super) const ALIGNMENT: usize = 16;

/// What is applied to each element, after the bias.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `x`.
    #[default]
    Identity,
    /// `max(x, 0)`.
    Relu,
    /// `x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2`. It is up to 5e-4 from the form with erf.
    GeluTanh,
}

impl Activation {
    /// GELU is `x / (1 + exp(-x (linear + cubic x^2)))`, a form in which nothing cancels.
    pub(super) const GELU_LINEAR: f64 = std::f64::consts::FRAC_2_SQRT_PI * std::f64::consts::SQRT_2;
    pub(super) const GELU_CUBIC: f64 = 0.044715 * Self::GELU_LINEAR;
}

/// Which elements of an FP8 factor share a scale. A value is its element times its scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scaling {
    /// All of them. The scale is one element.
    Tensor,
    /// A row of A, or a column of B (a row of a linear layer's weight). Scales are `[m]` or `[n]`.
    Row,
    /// 128 neighbours along `k`. Scales are `[m, k / 128]` or `[k / 128, n]`, rounded up.
    Blocks1x128,
    /// A square. Scales are `[m / 128, k / 128]` or `[k / 128, n / 128]`, rounded up.
    Blocks128x128,
}

impl Scaling {
    /// The shape of the scales of a factor that is seen as `[batch, rows, k]`.
    pub(super) fn shape(self, [batch, rows, k]: [usize; 3]) -> [usize; 3] {
        match self {
            Self::Tensor => [1; 3],
            Self::Row => [batch, rows, 1],
            Self::Blocks1x128 => [batch, rows, k.div_ceil(BLOCK)],
            Self::Blocks128x128 => [batch, rows.div_ceil(BLOCK), k.div_ceil(BLOCK)],
        }
    }

    pub(super) fn has_blocks(self) -> bool {
        matches!(self, Self::Blocks1x128 | Self::Blocks128x128)
    }
}

/// How an operand lies in memory, seen as `[batch, rows, columns]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Storage {
    /// The element type.
    pub dtype: DType,
    /// In elements. Zero repeats the operand along that dimension.
    pub strides: [usize; 3],
    /// On a GPU, its address is a multiple of 16 bytes. A plan that does not count on that takes any address.
    pub aligned: bool,
}

impl Storage {
    /// An aligned operand.
    pub const fn new(dtype: DType, strides: [usize; 3]) -> Self {
        Self { dtype, strides, aligned: true }
    }

    pub(crate) fn of(tensor: Tensor) -> Self {
        let aligned = tensor.on_host || tensor.address.is_multiple_of(ALIGNMENT);
        Self { dtype: tensor.dtype, strides: tensor.strides, aligned }
    }

    pub(super) fn transposed(mut self) -> Self {
        self.strides.swap(1, 2);
        self
    }
}

/// Where C is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Addend<T> {
    /// It is what D holds before the run.
    InPlace,
    /// It is a tensor of D's shape.
    Separate(T),
}

/// All that planning needs. [`Problem::of`] reads it from tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Problem {
    /// Matrices in D.
    pub batch: usize,
    /// Rows of A and D.
    pub m: usize,
    /// Columns of B and D.
    pub n: usize,
    /// Terms in each sum.
    pub k: usize,
    /// `[batch, m, k]`.
    pub a: Storage,
    /// `[batch, k, n]`.
    pub b: Storage,
    /// `[batch, m, n]`.
    pub c: Option<Addend<Storage>>,
    /// `[batch, m, n]`.
    pub d: Storage,
    /// `[batch, 1, n]`.
    pub bias: Option<Storage>,
    /// Laid out as A is: row scales are `[batch, m, 1]`.
    pub a_scale: Option<(Scaling, Storage)>,
    /// Laid out as B is: row scales are `[batch, 1, n]`.
    pub b_scale: Option<(Scaling, Storage)>,
    /// One element.
    pub d_scale: Option<Storage>,
    /// One element.
    pub amax: Option<Storage>,
    /// The activation.
    pub activation: Activation,
}

impl Problem {
    /// A linear layer without a bias, on dense tensors of one type: `[m, k]` inputs and an `[n, k]` weight.
    pub const fn linear(dtype: DType, m: usize, n: usize, k: usize) -> Self {
        Self {
            batch: 1,
            m,
            n,
            k,
            a: Storage::new(dtype, [0, k, 1]),
            b: Storage::new(dtype, [0, 1, k]),
            c: None,
            d: Storage::new(dtype, [0, n, 1]),
            bias: None,
            a_scale: None,
            b_scale: None,
            d_scale: None,
            amax: None,
            activation: Activation::Identity,
        }
    }

    /// Each operand that has a [`Storage`], with its name and shape, in the order of their roles.
    pub(super) fn storages(&mut self) -> [(&'static str, Option<&mut Storage>, [usize; 3]); 9] {
        fn scales(scale: &mut Option<(Scaling, Storage)>, factor: [usize; 3]) -> (Option<&mut Storage>, [usize; 3]) {
            scale.as_mut().map_or((None, factor), |(scaling, storage)| (Some(storage), scaling.shape(factor)))
        }
        let &mut Self { batch, m, n, k, .. } = self;
        let (a_scale, a_scales) = scales(&mut self.a_scale, [batch, m, k]);
        let (b_scale, [matrices, columns, rows]) = scales(&mut self.b_scale, [batch, n, k]);
        [
            ("a", Some(&mut self.a), [batch, m, k]),
            ("b", Some(&mut self.b), [batch, k, n]),
            ("c", if let Some(Addend::Separate(c)) = &mut self.c { Some(c) } else { None }, [batch, m, n]),
            ("d", Some(&mut self.d), [batch, m, n]),
            ("bias", self.bias.as_mut(), [batch, 1, n]),
            ("a_scale", a_scale, a_scales),
            ("b_scale", b_scale, [matrices, rows, columns]),
            ("d_scale", self.d_scale.as_mut(), [1; 3]),
            ("amax", self.amax.as_mut(), [1; 3]),
        ]
    }

    /// Checks the rules of every device, and zeroes the strides that no index uses, as views do.
    pub(super) fn checked(mut self) -> Result<Self> {
        check_limit("batch", self.batch, MAX_SIZE)?;
        for (name, size) in [("batch x m", self.m), ("batch x n", self.n), ("batch x k", self.k)] {
            check_limit(name, size.saturating_mul(self.batch.max(1)), MAX_SIZE)?;
        }
        for (name, storage, shape) in self.storages() {
            let Some(storage) = storage else { continue };
            let layout = Layout::strided(shape, storage.strides);
            if layout.span() > isize::MAX as usize / storage.dtype.size() {
                return Err(Error::invalid(
                    name,
                    format_args!("strides {:?}", storage.strides),
                    "ones that fit in memory",
                ));
            }
            storage.strides = layout.strides;
        }
        self.check_types().map(|()| self)
    }

    fn check_types(&self) -> Result {
        use DType::{Bf16, F8E4M3, F8E5M2, F16, F32, F64};
        let input = self.a.dtype;
        input.check("a", &[F8E4M3, F8E5M2, F16, Bf16, F32, F64])?;
        self.b.dtype.check("b", if input.is_fp8() { DType::FP8 } else { std::slice::from_ref(&input) })?;
        let (outputs, addends): (&[_], &[_]) =
            if input == F64 { (&[F64], &[F64]) } else { (&[F8E4M3, F8E5M2, F16, Bf16, F32], &[F16, Bf16, F32]) };
        self.d.dtype.check("d", outputs)?;
        let c = self.c.map(|c| if let Addend::Separate(storage) = c { storage } else { self.d });
        for (name, addend) in [("c", c), ("bias", self.bias)] {
            addend.map_or(Ok(()), |addend| addend.dtype.check(name, addends))?;
        }
        let scales = [("a_scale", self.a_scale, self.b_scale), ("b_scale", self.b_scale, self.a_scale)];
        for (name, scale, other) in scales {
            match scale {
                Some(_) if !input.is_fp8() => return Err(scale_without_fp8(name, input)),
                Some((_, storage)) => storage.dtype.check(name, &[F32])?,
                None if other.is_some_and(|(scaling, _)| scaling.has_blocks()) => {
                    return Err(Error::invalid(name, "none", "a scale, since the other factor has blocks of them"));
                }
                None => {}
            }
        }
        for (name, scalar) in [("d_scale", self.d_scale), ("amax", self.amax)] {
            scalar.map_or(Ok(()), |scalar| scalar.dtype.check(name, &[F32]))?;
        }
        if self.d_scale.is_some() && !self.d.dtype.is_fp8() {
            return Err(scale_without_fp8("d_scale", self.d.dtype));
        }
        Ok(())
    }

    /// Refuses tensors that a plan for this problem cannot run on.
    #[inline]
    pub(super) fn admit(&self, found: &Self) -> Result {
        if self == found { Ok(()) } else { (*self).admit_unequal(*found) }
    }

    #[cold]
    fn admit_unequal(mut self, mut found: Self) -> Result {
        fn compare<T: Debug + PartialEq>(name: &'static str, found: T, planned: T) -> Result {
            if found == planned {
                return Ok(());
            }
            Err(Error::invalid(name, format_args!("{found:?}"), format_args!("{planned:?}, as planned")))
        }
        let sizes = |problem: Self| [problem.batch, problem.m, problem.n, problem.k];
        let scalings = |problem: Self| [problem.a_scale, problem.b_scale].map(|scale| Some(scale?.0));
        compare("batch, m, n, k", sizes(found), sizes(self))?;
        compare("a_scale, b_scale", scalings(found), scalings(self))?;
        if [found.c, self.c].contains(&Some(Addend::InPlace)) {
            compare("c", found.c, self.c)?;
        }
        compare("activation", found.activation, self.activation)?;
        for ((name, planned, _), (_, found, _)) in self.storages().into_iter().zip(found.storages()) {
            let (Some(planned), Some(found)) = (&planned, &found) else {
                compare(name, found, planned)?;
                continue;
            };
            found.dtype.check(name, &[planned.dtype])?;
            if found.strides != planned.strides {
                let expected = format!("{:?}, as planned", planned.strides);
                return Err(Error::invalid(name, format_args!("strides {:?}", found.strides), expected));
            }
            if planned.aligned && !found.aligned {
                let expected = format!("a multiple of {ALIGNMENT}, as planned");
                return Err(Error::invalid(name, "a misaligned address", expected));
            }
        }
        Ok(())
    }
}

fn scale_without_fp8(name: &'static str, dtype: DType) -> Error {
    Error::invalid(name, format_args!("a scale for {dtype}"), "none: only FP8 has scales, and `alpha` serves the rest")
}

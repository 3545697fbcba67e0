//! Checks a view against what a plan wants, and fixes its address for one run.

use super::layout::MAX_RANK;
use super::{Header, Sink, Source, View, ViewMut};
use crate::{DType, Device, Error, Result, Stream};

/// What a plan wants of one argument.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub name: &'static str,
    pub dtypes: &'a [DType],
    /// A view may lack leading dimensions of size 1, and `[]` is also met by `[1]`.
    pub shape: &'a [usize],
    /// Whether host memory will do when the stream is a GPU's.
    pub may_be_on_host: bool,
}

impl<'a> Wanted<'a> {
    /// An argument that must be on the stream's device.
    pub fn new(name: &'static str, dtypes: &'a [DType], shape: &'a [usize]) -> Self {
        Self { name, dtypes, shape, may_be_on_host: false }
    }

    /// Labels or lengths, on the stream's device or the host.
    pub fn integers(name: &'static str, shape: &'a [usize]) -> Self {
        Self { name, dtypes: DType::INTEGERS, shape, may_be_on_host: true }
    }
}

/// A checked view: every index within the wanted shape is in bounds and aligned.
/// It is valid while the [`Bound`] that it came from lives.
#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    pub address: usize,
    pub dtype: DType,
    pub on_host: bool,
    /// In elements. Zero for a dimension that is absent or has size 1.
    pub strides: [usize; MAX_RANK],
}

impl Tensor {
    pub fn address_of(&self, index: [usize; MAX_RANK]) -> usize {
        let offset: usize = index.iter().zip(self.strides).map(|(at, stride)| at * stride).sum();
        self.address + offset * self.dtype.size()
    }

    /// The elements from `index` on.
    pub fn starting_at(self, index: [usize; MAX_RANK]) -> Self {
        Self { address: self.address_of(index), ..self }
    }

    /// The same elements with two dimensions exchanged.
    pub fn swapping(mut self, first: usize, second: usize) -> Self {
        self.strides.swap(first, second);
        self
    }

    /// The same elements with `count` more dimensions, of size 1, in front. There must be room.
    pub fn with_leading_axes(mut self, count: usize) -> Self {
        let strides = self.strides;
        self.strides = std::array::from_fn(|axis| axis.checked_sub(count).map_or(0, |from| strides[from]));
        self
    }

    /// Points at an element of a host tensor with at most one dimension.
    pub fn element<T>(&self, index: usize) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address_of([index, 0, 0]))
    }

    /// Reads a label or length.
    ///
    /// # Safety
    ///
    /// The tensor must be on the host, of an integer type, and the index within its shape.
    pub unsafe fn integer(&self, row: usize, column: usize) -> i64 {
        let pointer = std::ptr::with_exposed_provenance::<i64>(self.address_of([row, column, 0]));
        // SAFETY: binding checked bounds and alignment for every index within the shape.
        unsafe {
            match self.dtype {
                DType::I64 => pointer.read(),
                _ => pointer.cast::<i32>().read().into(),
            }
        }
    }

    /// The inverse of [`Self::integer`], for a value that fits.
    ///
    /// # Safety
    ///
    /// As for that, and the element must be ours to write.
    pub unsafe fn write_integer(&self, row: usize, column: usize, value: i64) {
        let pointer = std::ptr::with_exposed_provenance_mut::<i64>(self.address_of([row, column, 0]));
        // SAFETY: as above.
        unsafe {
            match self.dtype {
                DType::I64 => pointer.write(value),
                _ => pointer.cast::<i32>().write(value as i32),
            }
        }
    }
}

#[cfg(feature = "cudarc")]
type Guard<'a> = Option<cudarc::driver::SyncOnDrop<'a>>;
#[cfg(not(feature = "cudarc"))]
type Guard<'a> = Option<std::marker::PhantomData<&'a ()>>;

/// A [`Tensor`] with the guard that orders its buffer's other uses. Drop it after the last launch.
pub struct Bound<'a> {
    pub tensor: Tensor,
    _guard: Guard<'a>,
}

impl Header {
    #[inline]
    fn check(&self, wanted: Wanted, stream: &Stream) -> Result {
        let Wanted { name, .. } = wanted;
        self.dtype.check(name, wanted.dtypes)?;
        let shape = self.layout.shape();
        let fits = wanted.shape.strip_suffix(shape).is_some_and(|leading| leading.iter().all(|&size| size == 1));
        if !(fits || (wanted.shape.is_empty() && shape == [1])) {
            let expected = match wanted.shape {
                [] => "a single element".to_owned(),
                other => {
                    let ones = other.iter().take_while(|&&size| size == 1).count();
                    format!("shape {:?}", &other[ones.min(other.len().saturating_sub(shape.len().max(1)))..])
                }
            };
            return Err(Error::invalid(name, format_args!("shape {shape:?}"), expected));
        }
        let device = stream.device();
        if self.device != device && !(wanted.may_be_on_host && self.device == Device::Cpu) {
            let found = format!("memory on {}", self.device);
            return Err(Error::invalid(name, found, format_args!("memory on {device}")));
        }
        let span = self.layout.span();
        if span > self.capacity || span > isize::MAX as usize / self.dtype.size() {
            let found = format!("a buffer of {} elements", self.capacity);
            return Err(Error::invalid(name, found, format_args!("{span} for its shape and strides")));
        }
        Ok(())
    }

    #[inline]
    fn at<'a>(&self, wanted: Wanted, (address, guard): (usize, Guard<'a>)) -> Result<Bound<'a>> {
        let size = self.dtype.size();
        if self.layout.span() > 0 && (address == 0 || address & (size - 1) != 0) {
            let expected = format!("a non-zero multiple of {size}");
            return Err(Error::invalid(wanted.name, format_args!("address {address:#x}"), expected));
        }
        let (address, on_host) = (address + self.offset * size, self.device == Device::Cpu);
        let tensor = Tensor { address, dtype: self.dtype, on_host, strides: self.layout.strides };
        let missing = wanted.shape.len().saturating_sub(self.layout.shape().len());
        Ok(Bound { tensor: tensor.with_leading_axes(missing), _guard: guard })
    }
}

impl<'a> View<'a> {
    pub(crate) fn bind<'s>(self, wanted: Wanted, stream: &'s Stream) -> Result<Bound<'s>>
    where
        'a: 's,
    {
        self.header.check(wanted, stream)?;
        let place = match self.source {
            Source::Address(address, _) => (address, None),
            #[cfg(feature = "cudarc")]
            Source::Cudarc(buffer) => buffer.acquire(stream.cudarc(wanted.name)?),
        };
        self.header.at(wanted, place)
    }
}

impl<'a> ViewMut<'a> {
    pub(crate) fn bind<'s>(self, wanted: Wanted, stream: &'s Stream) -> Result<Bound<'s>>
    where
        'a: 's,
    {
        self.header.check(wanted, stream)?;
        let layout = self.header.layout;
        if !layout.is_nested() {
            let strides = &layout.strides[..layout.shape().len()];
            let found = format!("strides {strides:?} for shape {:?}", layout.shape());
            return Err(Error::invalid(wanted.name, found, "an output whose elements do not overlap"));
        }
        let place = match self.sink {
            Sink::Address(address, _) => (address, None),
            #[cfg(feature = "cudarc")]
            Sink::Cudarc(buffer) => buffer.acquire(stream.cudarc(wanted.name)?),
        };
        self.header.at(wanted, place)
    }

    /// Binds the first `bytes` bytes as a workspace.
    pub(crate) fn bind_workspace<'s>(self, bytes: usize, stream: &'s Stream) -> Result<Bound<'s>>
    where
        'a: 's,
    {
        let Header { dtype, layout, .. } = self.header;
        dtype.check("workspace", &[DType::U8])?;
        let size = layout.shape().iter().copied().fold(1, usize::saturating_mul);
        if size != layout.span() || !layout.is_nested() {
            return Err(Error::invalid("workspace", "a strided view", "contiguous bytes"));
        }
        if size < bytes {
            let expected = format!("at least {bytes}, the plan's workspace size");
            return Err(Error::invalid("workspace", format_args!("{size} bytes"), expected));
        }
        self.shaped([bytes]).bind(Wanted::new("workspace", &[DType::U8], &[bytes]), stream)
    }
}

//! Borrowed, strided tensors. A run checks its views, and names them in any error.

mod bound;
mod layout;

pub(crate) use bound::{Bound, Tensor, Wanted};
pub(crate) use layout::Layout;

#[cfg(feature = "cudarc")]
use crate::cuda::interop::{Readable, Writable};
use crate::{DType, Device, Element, Error, Result};
use std::marker::PhantomData;

/// What a view knows besides its address.
#[derive(Clone, Copy, Debug)]
struct Header {
    dtype: DType,
    device: Device,
    /// Elements of the buffer before the first.
    offset: usize,
    /// Elements that may be reached from the first.
    capacity: usize,
    layout: Layout,
}

impl Header {
    fn flat(dtype: DType, device: Device, capacity: usize) -> Self {
        Self { dtype, device, offset: 0, capacity, layout: Layout::contiguous([capacity]) }
    }
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Address(usize, PhantomData<&'a [u8]>),
    #[cfg(feature = "cudarc")]
    Cudarc(&'a dyn Readable),
}

enum Sink<'a> {
    Address(usize, PhantomData<&'a mut [u8]>),
    #[cfg(feature = "cudarc")]
    Cudarc(&'a mut dyn Writable),
}

/// A tensor that a run reads.
///
/// `View::from` takes a slice, an array, a `Vec` or (with the `cudarc` feature) a `CudaSlice`
/// or `CudaView`, and gives one dimension. [`View::shaped`] and [`View::strided`] give more.
///
/// ```
/// use losshead::View;
///
/// let (frames, batch, classes) = (5, 2, 3);
/// let batch_major = vec![0.0f32; batch * frames * classes];
/// let input = View::from(&batch_major).strided([frames, batch, classes], [classes, frames * classes, 1]);
/// assert_eq!(input.shape(), [5, 2, 3]);
/// ```
#[derive(Clone, Copy)]
pub struct View<'a> {
    header: Header,
    source: Source<'a>,
}

/// A tensor that a run overwrites. It is made as a [`View`] is, from a mutable borrow.
pub struct ViewMut<'a> {
    header: Header,
    sink: Sink<'a>,
}

fn checked_layout(argument: &'static str, shape: &[usize], strides: &[usize]) -> Result<Layout> {
    if shape.len() > layout::MAX_RANK {
        return Err(Error::invalid(argument, format_args!("shape {shape:?}"), "at most three dimensions"));
    }
    if shape.len() != strides.len() {
        return Err(Error::invalid(argument, format_args!("strides {strides:?}"), format_args!("{}", shape.len())));
    }
    Ok(Layout::of_slices(shape, strides))
}

macro_rules! layout_methods {
    ($view:ident) => {
        impl $view<'_> {
            /// The rest of the buffer after `count` elements, in one dimension.
            pub fn skipping(mut self, count: usize) -> Self {
                let Header { dtype, device, offset, capacity, .. } = self.header;
                let count = count.min(capacity);
                self.header = Header { offset: offset + count, ..Header::flat(dtype, device, capacity - count) };
                self
            }

            /// The same memory in row-major order with this shape.
            pub fn shaped<const RANK: usize>(mut self, shape: [usize; RANK]) -> Self {
                self.header.layout = Layout::contiguous(shape);
                self
            }

            /// The same memory with this shape and these strides, counted in elements.
            pub fn strided<const RANK: usize>(mut self, shape: [usize; RANK], strides: [usize; RANK]) -> Self {
                self.header.layout = Layout::strided(shape, strides);
                self
            }

            /// [`Self::strided`] for a rank that only the running program knows. An error names `argument`.
            pub fn laid_out(mut self, argument: &'static str, shape: &[usize], strides: &[usize]) -> Result<Self> {
                self.header.layout = checked_layout(argument, shape, strides)?;
                Ok(self)
            }

            /// The same memory with its last two dimensions swapped. A vector becomes a column.
            pub fn transposed(mut self) -> Self {
                self.header.layout = self.header.layout.transposed();
                self
            }

            /// The size of each dimension.
            pub fn shape(&self) -> &[usize] {
                self.header.layout.shape()
            }

            /// The element type.
            pub fn dtype(&self) -> DType {
                self.header.dtype
            }

            /// Where the elements are.
            pub fn device(&self) -> Device {
                self.header.device
            }
        }

        impl std::fmt::Debug for $view<'_> {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.debug_tuple(stringify!($view)).field(&self.header).finish()
            }
        }
    };
}
layout_methods!(View);
layout_methods!(ViewMut);

impl<'a> View<'a> {
    /// A view of `len` elements at a host or device address.
    ///
    /// # Safety
    ///
    /// The elements must be readable on `device`, and nothing may change them until the work
    /// that is queued with this view has finished.
    pub unsafe fn from_raw(device: Device, dtype: DType, address: usize, len: usize) -> Self {
        Self { header: Header::flat(dtype, device, len), source: Source::Address(address, PhantomData) }
    }

    #[cfg(feature = "cudarc")]
    pub(crate) fn cudarc(buffer: &'a dyn Readable, device: Device, dtype: DType, len: usize) -> Self {
        Self { header: Header::flat(dtype, device, len), source: Source::Cudarc(buffer) }
    }
}

impl<'a> ViewMut<'a> {
    /// A view of `len` elements at a host or device address.
    ///
    /// # Safety
    ///
    /// The elements must be writable on `device`, and nothing else may use them until the work
    /// that is queued with this view has finished.
    pub unsafe fn from_raw(device: Device, dtype: DType, address: usize, len: usize) -> Self {
        Self { header: Header::flat(dtype, device, len), sink: Sink::Address(address, PhantomData) }
    }

    /// For host memory that was just allocated: asks Linux for huge pages if it is large, since faulting in small
    /// ones takes longer than a loss does. Its contents stay as they are, and a GPU's memory is left alone.
    pub fn in_huge_pages(self) -> Self {
        let Header { dtype, device, offset, capacity, .. } = self.header;
        if let (Device::Cpu, Sink::Address(address, _)) = (device, &self.sink) {
            crate::cpu::pages::ask_for_huge_pages(address + offset * dtype.size(), capacity * dtype.size());
        }
        self
    }

    /// The same view for a shorter time, so that this one can be used again.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        let sink = match &mut self.sink {
            Sink::Address(address, _) => Sink::Address(*address, PhantomData),
            #[cfg(feature = "cudarc")]
            Sink::Cudarc(buffer) => Sink::Cudarc(&mut **buffer),
        };
        ViewMut { header: self.header, sink }
    }

    #[cfg(feature = "cudarc")]
    pub(crate) fn cudarc(buffer: &'a mut dyn Writable, device: Device, dtype: DType, len: usize) -> Self {
        Self { header: Header::flat(dtype, device, len), sink: Sink::Cudarc(buffer) }
    }
}

impl<'a, T: Element> From<&'a [T]> for View<'a> {
    fn from(slice: &'a [T]) -> Self {
        let address = slice.as_ptr().expose_provenance();
        // SAFETY: the view keeps the borrow, and a run is done with host memory when it returns.
        unsafe { Self::from_raw(Device::Cpu, T::DTYPE, address, slice.len()) }
    }
}

impl<'a, T: Element> From<&'a mut [T]> for ViewMut<'a> {
    fn from(slice: &'a mut [T]) -> Self {
        let address = slice.as_mut_ptr().expose_provenance();
        // SAFETY: the view keeps the borrow, and a run is done with host memory when it returns.
        unsafe { Self::from_raw(Device::Cpu, T::DTYPE, address, slice.len()) }
    }
}

impl<'a, T: Element, const N: usize> From<&'a [T; N]> for View<'a> {
    fn from(array: &'a [T; N]) -> Self {
        array.as_slice().into()
    }
}

impl<'a, T: Element, const N: usize> From<&'a mut [T; N]> for ViewMut<'a> {
    fn from(array: &'a mut [T; N]) -> Self {
        array.as_mut_slice().into()
    }
}

impl<'a, T: Element> From<&'a Vec<T>> for View<'a> {
    fn from(vector: &'a Vec<T>) -> Self {
        vector.as_slice().into()
    }
}

impl<'a, T: Element> From<&'a mut Vec<T>> for ViewMut<'a> {
    fn from(vector: &'a mut Vec<T>) -> Self {
        vector.as_mut_slice().into()
    }
}

//! Test data on either device, and the ways that it can lie in memory.

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use cudarc::driver::result::memset_d8_async;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use losshead::{DType, Device, F8E4M3, F8E5M2, View, ViewMut, bf16, f16};
use std::sync::Arc;

/// Fills memory that a run must not read, or must overwrite. As a float of any type it is NaN.
const GARBAGE: u8 = 0xff;
/// Fills the gaps of an output, which a run must leave alone.
const GAP: f64 = 80.0;

/// How a `[frames, batch, classes]` tensor lies in memory.
#[derive(Clone, Copy, Debug, Default)]
pub enum Order {
    #[default]
    TimeMajor,
    BatchMajor,
    /// `[batch, classes, frames]`, as a convolution leaves it.
    FramesLast,
    /// Time-major, one element into its buffer and with three more between rows.
    Gapped,
    /// Time-major, one element into its buffer.
    Offset,
    /// Time-major, with gaps that keep every row aligned.
    Pitched,
}

impl Order {
    pub const ALL: [Self; 4] = [Self::TimeMajor, Self::BatchMajor, Self::FramesLast, Self::Gapped];

    /// The first element, the strides, and the buffer's length.
    pub fn place(self, [frames, batch, classes]: [usize; 3]) -> (usize, [usize; 3], usize) {
        let dense = frames * batch * classes;
        match self {
            Self::TimeMajor => (0, [batch * classes, classes, 1], dense),
            Self::BatchMajor => (0, [classes, frames * classes, 1], dense),
            Self::FramesLast => (0, [1, classes * frames, frames], dense),
            Self::Gapped => (1, [batch * (classes + 3), classes + 3, 1], 1 + frames * batch * (classes + 3)),
            Self::Offset => (1, [batch * classes, classes, 1], 1 + dense),
            Self::Pitched => {
                let pitch = (classes + 1).next_multiple_of(16);
                (0, [batch * pitch, pitch, 1], frames * batch * pitch)
            }
        }
    }

    /// A buffer that holds `values`, with `gap` between them.
    pub fn spread(self, shape: [usize; 3], values: impl IntoIterator<Item = f64>, gap: f64) -> Vec<f64> {
        let mut stored = vec![gap; self.place(shape).2];
        self.offsets(shape).zip(values).for_each(|(at, value)| stored[at] = value);
        stored
    }

    /// An output before a run.
    pub fn unwritten(self, shape: [usize; 3]) -> Vec<f64> {
        self.marked(shape, std::iter::repeat(f64::NAN))
    }

    /// An output that holds `values` before a run.
    pub fn marked(self, shape: [usize; 3], values: impl IntoIterator<Item = f64>) -> Vec<f64> {
        self.spread(shape, values, GAP)
    }

    /// An output's elements after it.
    #[track_caller]
    pub fn written(self, shape: [usize; 3], mut stored: Vec<f64>) -> Vec<f64> {
        let values = self.offsets(shape).map(|at| std::mem::replace(&mut stored[at], GAP)).collect();
        assert!(stored.iter().all(|&value| value == GAP), "a gap was written: {self:?} {shape:?}");
        values
    }

    /// Where each element is, in time-major order.
    pub fn offsets(self, shape: [usize; 3]) -> impl Iterator<Item = usize> {
        let ((first, strides, _), [frames, batch, classes]) = (self.place(shape), shape);
        let of_row = move |row| {
            (0..classes)
                .map(move |class| first + row / batch * strides[0] + row % batch * strides[1] + class * strides[2])
        };
        (0..frames * batch).flat_map(of_row)
    }
}

/// Elements of any type on either device. GPU allocations have no slack, so that the emulator
/// and compute-sanitizer see every access past the end.
pub struct Buffer {
    dtype: DType,
    len: usize,
    host: Vec<u64>,
    gpu: Option<CudaSlice<u8>>,
}

type Gpu<'a> = Option<&'a Arc<CudaStream>>;

impl Buffer {
    fn new<T: Pod>(gpu: Gpu, dtype: DType, values: impl Iterator<Item = T>) -> Self {
        let values: Vec<T> = values.collect();
        let gpu = gpu.map(|stream| {
            stream.clone_htod(if values.is_empty() { &[GARBAGE][..] } else { cast_slice::<T, u8>(&values) }).unwrap()
        });
        Self {
            dtype,
            len: values.len(),
            host: if gpu.is_some() { Vec::new() } else { pod_collect_to_vec(&values) },
            gpu,
        }
    }

    pub fn floats(gpu: Gpu, dtype: DType, values: &[f64]) -> Self {
        let values = values.iter().copied();
        match dtype {
            DType::F8E4M3 => Self::new(gpu, dtype, values.map(F8E4M3::from_f64)),
            DType::F8E5M2 => Self::new(gpu, dtype, values.map(F8E5M2::from_f64)),
            DType::F16 => Self::new(gpu, dtype, values.map(f16::from_f64)),
            DType::Bf16 => Self::new(gpu, dtype, values.map(bf16::from_f64)),
            DType::F32 => Self::new(gpu, dtype, values.map(|value| value as f32)),
            _ => Self::new(gpu, dtype, values),
        }
    }

    pub fn integers(gpu: Gpu, narrow: bool, values: &[i64]) -> Self {
        let values = values.iter().copied();
        if narrow {
            Self::new(gpu, DType::I32, values.map(|value| value as i32))
        } else {
            Self::new(gpu, DType::I64, values)
        }
    }

    /// One byte more than `bytes`, so that the workspace can start at an odd address. It is
    /// garbage, or with `LOSSHEAD_TEST_UNINITIALIZED` left for compute-sanitizer's initcheck to watch.
    pub fn workspace(gpu: Gpu, bytes: usize) -> Self {
        let Some(stream) = gpu else { return Self::new(gpu, DType::U8, std::iter::repeat_n(GARBAGE, bytes + 1)) };
        // SAFETY: the host never reads it.
        let memory = unsafe { stream.alloc(bytes + 1) }.unwrap();
        if std::env::var_os("LOSSHEAD_TEST_UNINITIALIZED").is_none() {
            // SAFETY: the memory has that many bytes, and the stream is its own.
            unsafe { memset_d8_async(memory.device_ptr(stream).0, GARBAGE, bytes + 1, stream.cu_stream()) }.unwrap();
        }
        Self { dtype: DType::U8, len: bytes + 1, host: Vec::new(), gpu: Some(memory) }
    }

    pub fn overwrite(&mut self, values: &[i64]) {
        let memory = self.gpu.as_mut().unwrap();
        memory.stream().clone().memcpy_htod(cast_slice::<_, u8>(values), memory).unwrap();
    }

    fn on_gpu(&self) -> Option<(Device, usize)> {
        let memory = self.gpu.as_ref()?;
        Some((Device::Cuda(memory.ordinal()), memory.device_ptr(memory.stream()).0 as usize))
    }

    /// The elements from `first` on.
    pub fn view(&self, first: usize) -> View<'_> {
        let (device, address) = self.on_gpu().unwrap_or((Device::Cpu, self.host.as_ptr().expose_provenance()));
        // SAFETY: the view borrows the buffer, whose memory is freed in stream order.
        unsafe { View::from_raw(device, self.dtype, address + first * self.dtype.size(), self.len - first) }
    }

    pub fn view_mut(&mut self, first: usize) -> ViewMut<'_> {
        let (device, address) = self.on_gpu().unwrap_or((Device::Cpu, self.host.as_mut_ptr().expose_provenance()));
        // SAFETY: the view borrows the buffer, whose memory is freed in stream order.
        unsafe { ViewMut::from_raw(device, self.dtype, address + first * self.dtype.size(), self.len - first) }
    }

    pub fn values(&self) -> Vec<f64> {
        fn widened<T: Pod + Into<f64>>(words: &[u64], len: usize) -> Vec<f64> {
            cast_slice::<_, T>(words)[..len].iter().map(|&value| value.into()).collect()
        }
        let copied = self.gpu.as_ref().map(|memory| pod_collect_to_vec(&memory.stream().clone_dtoh(memory).unwrap()));
        let words = copied.as_ref().unwrap_or(&self.host);
        match self.dtype {
            DType::F8E4M3 => widened::<F8E4M3>(words, self.len),
            DType::F8E5M2 => widened::<F8E5M2>(words, self.len),
            DType::F16 => widened::<f16>(words, self.len),
            DType::Bf16 => widened::<bf16>(words, self.len),
            DType::F32 => widened::<f32>(words, self.len),
            DType::I32 => widened::<i32>(words, self.len),
            DType::I64 => cast_slice::<u64, i64>(words)[..self.len].iter().map(|&value| value as f64).collect(),
            _ => widened::<f64>(words, self.len),
        }
    }
}

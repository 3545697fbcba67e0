//! The device that a command runs on, and memory there.

use crate::elements::Elements;
use anyhow::{Context, Result, bail};
#[cfg(feature = "cuda")]
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use losshead::{DType, Device, Stream, View, ViewMut};
use rand::Rng;

/// Parses `cpu`, `cuda` or `cuda:N`.
pub fn parse_device(text: &str) -> Result<Device> {
    match (text, text.strip_prefix("cuda:").map(str::parse)) {
        ("cpu", _) => Ok(Device::Cpu),
        ("cuda", _) => Ok(Device::Cuda(0)),
        (_, Some(Ok(ordinal))) => Ok(Device::Cuda(ordinal)),
        _ => bail!("expected cpu, cuda or cuda:N"),
    }
}

pub struct Processor {
    pub stream: Stream,
    pub name: String,
    #[cfg(feature = "cuda")]
    pub gpu: Option<std::sync::Arc<CudaStream>>,
}

impl Processor {
    /// Without a choice, the first GPU if it can be used, and else the CPU.
    pub fn open(choice: Option<Device>) -> Result<Self> {
        match choice {
            Some(Device::Cpu) => Ok(Self::cpu()),
            Some(Device::Cuda(ordinal)) => Self::cuda(ordinal),
            None => Ok(Self::cuda(0).unwrap_or_else(|_error| {
                #[cfg(feature = "cuda")]
                if losshead::cuda::gpus().is_ok_and(|gpus| !gpus.is_empty()) {
                    eprintln!("note: using the CPU, because {_error:#}");
                }
                Self::cpu()
            })),
        }
    }

    fn cpu() -> Self {
        Self {
            stream: Stream::cpu(),
            name: format!("cpu ({} threads)", rayon::current_num_threads()),
            #[cfg(feature = "cuda")]
            gpu: None,
        }
    }

    #[cfg(feature = "cuda")]
    fn cuda(ordinal: usize) -> Result<Self> {
        // cudarc panics without a driver, so the library looks first.
        // SAFETY: null is the default stream.
        unsafe { Stream::from_raw(ordinal, std::ptr::null_mut()) }?;
        losshead::cuda::nvrtc_info()?;
        let context = CudaContext::new(ordinal)?;
        // SAFETY: there is one stream, so buffers need no events to order their uses.
        unsafe { context.disable_event_tracking() };
        let gpu = context.new_stream()?;
        Ok(Self {
            stream: Stream::from_cudarc(&gpu)?,
            name: format!("cuda:{ordinal} ({})", context.name()?),
            gpu: Some(gpu),
        })
    }

    #[cfg(not(feature = "cuda"))]
    fn cuda(_ordinal: usize) -> Result<Self> {
        bail!("this build has no `cuda` feature")
    }

    pub fn upload(&self, elements: &Elements) -> Result<Buffer> {
        self.repeating(elements, elements.len)
    }

    /// `len` elements that repeat a period, which must be whole words unless it is all of them.
    pub fn repeating(&self, period: &Elements, len: usize) -> Result<Buffer> {
        let (mut buffer, period) = (self.zeros(period.dtype, len)?, &period.words[..]);
        let count = (len * buffer.dtype.size()).div_ceil(size_of::<u64>());
        for first in (0..count).step_by(period.len().max(1)) {
            let part = &period[..period.len().min(count - first)];
            match &mut buffer.memory {
                Memory::Host(words) => words[first..][..part.len()].copy_from_slice(part),
                #[cfg(feature = "cuda")]
                Memory::Gpu { words, .. } => {
                    words.stream().clone().memcpy_htod(part, &mut words.slice_mut(first..first + part.len()))?
                }
            }
        }
        Ok(buffer)
    }

    /// Copies of one set of normal values with this standard deviation. A long one repeats.
    pub fn normal(
        &self,
        dtype: DType,
        len: usize,
        spread: f64,
        copies: usize,
        rng: &mut impl Rng,
    ) -> Result<Vec<Buffer>> {
        // Eight times a prime.
        const PERIOD: usize = 8 * 125_003;
        let period = Elements::normal(dtype, len.min(PERIOD), spread, rng);
        (0..copies).map(|_| self.repeating(&period, len)).collect()
    }

    pub fn zeros(&self, dtype: DType, len: usize) -> Result<Buffer> {
        let (bytes, device) = (len.saturating_mul(dtype.size()), self.stream.device());
        let (count, too_large) =
            (bytes.div_ceil(size_of::<u64>()).max(1), || format!("{device} has no room for {bytes} bytes"));
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            let words = gpu.alloc_zeros(count).with_context(too_large)?;
            let address = words.device_ptr(gpu).0 as usize;
            return Ok(Buffer { dtype, len, device, memory: Memory::Gpu { words, address } });
        }
        Ok(Buffer {
            dtype,
            len,
            device,
            memory: Memory::Host(bytemuck::try_zeroed_vec(count).ok().with_context(too_large)?),
        })
    }
}

pub enum Memory {
    Host(Vec<u64>),
    #[cfg(feature = "cuda")]
    Gpu {
        words: CudaSlice<u64>,
        address: usize,
    },
}

/// [`Elements`] on a [`Processor`].
pub struct Buffer {
    dtype: DType,
    len: usize,
    device: Device,
    pub memory: Memory,
}

impl Buffer {
    pub fn view(&self) -> View<'_> {
        let address = match &self.memory {
            Memory::Host(words) => words.as_ptr().expose_provenance(),
            #[cfg(feature = "cuda")]
            Memory::Gpu { address, .. } => *address,
        };
        // SAFETY: the view borrows the buffer, and all GPU work on it is in one stream's order.
        unsafe { View::from_raw(self.device, self.dtype, address, self.len) }
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let address = match &mut self.memory {
            Memory::Host(words) => words.as_mut_ptr().expose_provenance(),
            #[cfg(feature = "cuda")]
            Memory::Gpu { address, .. } => *address,
        };
        // SAFETY: the view borrows the buffer, and all GPU work on it is in one stream's order.
        unsafe { ViewMut::from_raw(self.device, self.dtype, address, self.len) }
    }

    pub fn download(self) -> Result<Elements> {
        let Self { dtype, len, memory, .. } = self;
        match memory {
            Memory::Host(words) => Ok(Elements { dtype, len, words }),
            #[cfg(feature = "cuda")]
            Memory::Gpu { words, .. } => Ok(Elements { dtype, len, words: words.stream().clone_dtoh(&words)? }),
        }
    }
}

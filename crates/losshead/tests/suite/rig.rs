//! Puts a case on a device, runs it, and brings the results back.

use super::Case;
use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use losshead::cpu::InstructionSet;
use losshead::ctc::{Batch, Plan, Problem};
use losshead::{DType, Device, Preference, Reduction, Result, Stream, View, ViewMut, bf16, f16};
use std::sync::Arc;

/// Fills memory that a run must not read, or must overwrite. As a float of any type it is NaN.
const GARBAGE: u8 = 0xff;
/// Fills the gaps of an output, which a run must leave alone.
const GAP: f64 = 77.0;

pub struct Rig {
    pub stream: Stream,
    pub preference: Preference,
    pub cudarc: Option<Arc<CudaStream>>,
}

/// The gradient is time-major.
#[derive(Clone, Debug, PartialEq)]
pub struct Outputs {
    pub loss: Vec<f64>,
    pub gradient: Vec<f64>,
}

impl Rig {
    pub fn cpu(instructions: InstructionSet) -> Self {
        Self {
            stream: Stream::cpu(),
            preference: Preference::default().with_instruction_set(instructions),
            cudarc: None,
        }
    }

    pub fn cuda(ordinal: usize) -> Self {
        let context = CudaContext::new(ordinal).unwrap();
        // SAFETY: each buffer is used on one stream only.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream().unwrap();
        Self { stream: Stream::from_cudarc(&stream).unwrap(), preference: Preference::default(), cudarc: Some(stream) }
    }

    /// The same device, with a stream of its own.
    pub fn sibling(&self) -> Self {
        match self.stream.device() {
            Device::Cpu => Self::cpu(self.preference.instruction_set.unwrap()),
            Device::Cuda(ordinal) => Self::cuda(ordinal),
        }
    }

    pub fn plan(&self, case: &Case) -> Plan {
        self.load(case).unwrap().plan
    }

    /// The fused run.
    #[track_caller]
    pub fn run(&self, case: &Case) -> Outputs {
        self.try_run(case).unwrap_or_else(|error| panic!("{error}: {case:?}"))
    }

    pub fn try_run(&self, case: &Case) -> Result<Outputs> {
        let mut loaded = self.load(case)?;
        loaded.fused(&self.stream)?;
        self.stream.check()?;
        Ok(loaded.outputs())
    }

    pub fn load(&self, case: &Case) -> Result<Loaded> {
        let ([frames, batch, _], storage, gpu) = (case.shape, case.storage, self.cudarc.as_ref());
        let mut input = vec![f64::NAN; storage.input.place(case.shape).2];
        let mut gradient = vec![GAP; storage.gradient.place(case.shape).2];
        let mut values = case.input.clone();
        for (sample, &length) in case.input_lengths.iter().enumerate() {
            (length as usize..frames).for_each(|padded| values[case.row(padded, sample)].fill(f64::NAN));
        }
        storage.input.offsets(case.shape).zip(values).for_each(|(at, value)| input[at] = value);
        storage.gradient.offsets(case.shape).for_each(|at| gradient[at] = f64::NAN);

        let width = case.targets.iter().map(Vec::len).max().unwrap_or(0) + storage.spare_width;
        let padding = |target: &[i64]| vec![-9; if storage.concatenated { 0 } else { width - target.len() }];
        let targets: Vec<_> =
            case.targets.iter().flat_map(|target| [target.clone(), padding(target)].concat()).collect();
        let true_lengths: Vec<_> = case.targets.iter().map(|target| target.len() as i64).collect();
        let all = [&targets, &case.input_lengths, case.false_lengths.as_ref().unwrap_or(&true_lengths)];
        let integers = [0, 1, 2]
            .map(|k| Buffer::integers(gpu.filter(|_| !storage.on_host[k]), storage.narrow_integers[k], all[k]));

        let inputs = Inputs { case: case.clone(), input: Buffer::floats(gpu, case.dtype, &input), integers, width };
        let plan = Plan::new(Problem::of(&inputs.batch(), case.options)?, self.stream.device(), self.preference)?;
        let losses = if case.options.reduction == Reduction::None { batch } else { 1 };
        Ok(Loaded {
            inputs,
            upstream: case.upstream.as_ref().map(|upstream| Buffer::floats(gpu, case.dtype.math(), upstream)),
            loss: Buffer::floats(gpu, case.dtype.math(), &vec![f64::NAN; losses]),
            gradient: Buffer::floats(gpu, case.dtype, &gradient),
            workspace: Buffer::workspace(gpu, plan.workspace_size()),
            plan,
        })
    }
}

pub struct Inputs {
    case: Case,
    input: Buffer,
    pub integers: [Buffer; 3],
    width: usize,
}

impl Inputs {
    pub fn batch(&self) -> Batch<'_> {
        let Case { shape, storage, .. } = self.case;
        let (first, strides, _) = storage.input.place(shape);
        let [targets, input_lengths, target_lengths] = self.integers.each_ref().map(|buffer| buffer.view(0));
        let targets = if storage.concatenated { targets } else { targets.shaped([shape[1], self.width]) };
        Batch { input: self.input.view(first).strided(shape, strides), targets, input_lengths, target_lengths }
    }

    pub fn as_gradient<'a>(&self, buffer: &'a mut Buffer) -> ViewMut<'a> {
        let (first, strides, _) = self.case.storage.gradient.place(self.case.shape);
        buffer.view_mut(first).strided(self.case.shape, strides)
    }
}

/// A case that is ready to run.
pub struct Loaded {
    pub plan: Plan,
    pub inputs: Inputs,
    pub upstream: Option<Buffer>,
    pub loss: Buffer,
    pub gradient: Buffer,
    pub workspace: Buffer,
}

impl Loaded {
    pub fn fused(&mut self, stream: &Stream) -> Result {
        let (upstream, gradient) =
            (self.upstream.as_ref().map(|upstream| upstream.view(0)), self.inputs.as_gradient(&mut self.gradient));
        self.plan.fused(
            &self.inputs.batch(),
            upstream,
            self.loss.view_mut(0),
            gradient,
            self.workspace.view_mut(1),
            stream,
        )
    }

    pub fn outputs(&self) -> Outputs {
        let (case, mut stored) = (&self.inputs.case, self.gradient.values());
        let gradient =
            case.storage.gradient.offsets(case.shape).map(|at| std::mem::replace(&mut stored[at], GAP)).collect();
        assert!(stored.iter().all(|&value| value == GAP), "a gap was written: {case:?}");
        Outputs { loss: self.loss.values(), gradient }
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
        match gpu.filter(|_| std::env::var_os("LOSSHEAD_TEST_UNINITIALIZED").is_some()) {
            Some(stream) => {
                // SAFETY: the host never reads it.
                let memory = unsafe { stream.alloc(bytes + 1) }.unwrap();
                Self { dtype: DType::U8, len: bytes + 1, host: Vec::new(), gpu: Some(memory) }
            }
            None => Self::new(gpu, DType::U8, std::iter::repeat_n(GARBAGE, bytes + 1)),
        }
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
            DType::F16 => widened::<f16>(words, self.len),
            DType::Bf16 => widened::<bf16>(words, self.len),
            DType::F32 => widened::<f32>(words, self.len),
            _ => widened::<f64>(words, self.len),
        }
    }
}

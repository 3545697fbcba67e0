//! The plan that every loss has, and the checks that every run of one passes.

#[cfg(feature = "cuda")]
use crate::cuda::{self, Gpu};
use crate::device::Queue;
use crate::target::Target;
use crate::tensor::{Bound, Tensor, Wanted};
#[cfg(feature = "cuda")]
use crate::tune::Rehearsal;
use crate::{
    Backend, DType, Device, Operation, PrecisionGuarantee, Preference, Reduction, Result, Sku, Stream, View, ViewMut,
};
use fearless_simd::Level;
use std::fmt::Debug;

/// The problem of a loss: [`crate::ctc::Problem`], [`crate::cross_entropy::Problem`] or
/// [`crate::multilabel_margin::Problem`].
pub trait Loss: Copy + Debug + Send + Sync {
    /// The tensors that a run reads.
    type Batch<'a>;
}

/// What [`LossPlan::once`] computes.
#[derive(Debug, Default)]
pub struct Request<'a> {
    /// The loss, if it is wanted.
    pub loss: Option<ViewMut<'a>>,
    /// The gradient, if it is wanted.
    pub gradient: Option<ViewMut<'a>>,
    /// What the gradient is multiplied by: one if absent.
    pub upstream: Option<View<'a>>,
}

/// What a loss adds to [`LossPlan`].
pub(crate) trait Definition: Loss {
    const OPERATION: Operation;
    /// The batch's tensors other than the input, bound.
    type Labels: Copy;
    type Cpu: CpuEngine<Self> + Clone;
    #[cfg(feature = "cuda")]
    type Cuda: CudaEngine<Self> + Rehearsal<Self> + Clone;

    fn check(&self) -> Result;
    fn dtype(&self) -> DType;
    fn input_shape(&self) -> impl AsRef<[usize]>;
    fn samples(&self) -> usize;
    fn reduction(&self) -> Reduction;
    fn input<'a>(batch: &Self::Batch<'a>) -> View<'a>;
    /// Binds the labels and checks those on the host. They are valid while `run` runs.
    fn with_labels(&self, batch: &Self::Batch<'_>, stream: &Stream, run: impl FnOnce(Self::Labels) -> Result)
    -> Result;
}

/// The arguments of one run, checked against its problem. Classes are the third dimension.
#[derive(Clone, Copy)]
pub(crate) struct Run<L: Definition> {
    pub input: Tensor,
    pub labels: L::Labels,
    /// One when absent.
    pub upstream: Option<Tensor>,
    pub loss: Option<Tensor>,
    pub gradient: Option<Tensor>,
    pub workspace: usize,
    /// A head runs its loss on one part of the batch at a time. `input` and `gradient` then hold only that part.
    pub window: Option<Window>,
}

/// A part of a batch. The windows of one batch come in order, and share a workspace.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    /// Samples are counted among those that are kept. The first window is empty, and only prepares.
    pub first: usize,
    pub count: usize,
    /// The address of the i64s that say which rows were kept, or zero if all were. Each loss has its own form.
    pub table: usize,
    pub is_first: bool,
    /// It writes a reduced loss, and reports a bad sample.
    pub is_last: bool,
}

impl<L: Definition> Run<L> {
    /// The loss as one for each sample, or as the reduced one.
    #[cfg(feature = "cuda")]
    pub fn losses(&self, reduction: Reduction) -> (Option<Tensor>, Option<Tensor>) {
        if reduction == Reduction::None { (self.loss, None) } else { (None, self.loss) }
    }

    /// The whole batch, if there is no window.
    pub fn part(&self, samples: usize) -> Window {
        self.window.unwrap_or(Window { first: 0, count: samples, table: 0, is_first: true, is_last: true })
    }
}

/// An entry of a table of i64s, or without a table the index itself.
///
/// # Safety
///
/// The address must be zero, or that of a table on the host that has this entry.
pub(crate) unsafe fn table_entry(table: usize, index: usize) -> usize {
    if table == 0 {
        return index;
    }
    // SAFETY: the caller vouches for it.
    unsafe { std::ptr::with_exposed_provenance::<i64>(table).add(index).read() as usize }
}

/// A loss's back end on one device.
pub(crate) trait Engine: Debug + Send + Sync {
    fn workspace_size(&self, gradient: bool) -> usize;
    fn variant(&self) -> String;

    fn backend(&self) -> Backend {
        Backend::Native
    }

    /// Where a first window leaves the f64 that every gradient is divided by, if the labels decide that.
    fn divisor_at(&self, _workspace: usize) -> Option<usize> {
        None
    }

    /// What is left of the promise that our own kernels make.
    fn guarantee(&self, usual: PrecisionGuarantee) -> PrecisionGuarantee {
        usual
    }
}

pub(crate) trait CpuEngine<L: Definition>: Engine + Sized {
    /// It uses fewer threads if that keeps the workspace within `limit`.
    fn new(problem: &L, limit: usize) -> Result<Self>;

    /// # Safety
    ///
    /// `run` must be bound on the host to `problem`, which the engine was made for.
    unsafe fn run(&self, problem: &L, run: &Run<L>, level: Level) -> Result;
}

#[cfg(feature = "cuda")]
pub(crate) trait CudaEngine<L: Definition>: Engine + Sized {
    /// Without one of the tuner's candidates, or with one that this problem lacks, a fixed rule chooses.
    fn new(problem: &L, gpu: &Gpu, preference: Preference, candidate: Option<&str>) -> Result<Self>;

    /// # Safety
    ///
    /// `run` must be bound to `problem` and the queue, the engine must have been made for both,
    /// and the queue's context must be current.
    unsafe fn run(&self, problem: &L, run: &Run<L>, queue: &cuda::Queue) -> Result;
}

/// A loss's problem made ready for one device. It is immutable, and any number of threads and
/// streams may run it at once, each with its own workspace.
#[derive(Clone, Debug)]
#[allow(private_bounds, reason = "only this crate defines losses")]
pub struct LossPlan<L: Definition> {
    problem: L,
    pub(crate) target: Target,
    engine: Placed<L>,
}

#[derive(Clone, Debug)]
enum Placed<L: Definition> {
    Cpu(L::Cpu, Level),
    #[cfg(feature = "cuda")]
    Cuda(L::Cuda),
}

#[allow(private_bounds, reason = "only this crate defines losses")]
impl<L: Definition> LossPlan<L> {
    /// Checks the problem and chooses its kernels. The first plan that needs a kernel compiles it.
    ///
    /// A CPU plan uses at most as many threads as the current rayon pool, or [`crate::cpu::Threads`], has.
    pub fn new(problem: L, device: Device, preference: Preference) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if preference.tuned {
            return crate::tune::stored_plan(problem, device, preference);
        }
        Self::with_candidate(problem, device, preference, None)
    }

    pub(crate) fn with_candidate(
        problem: L,
        device: Device,
        preference: Preference,
        candidate: Option<&str>,
    ) -> Result<Self> {
        let plan = Self::nearest(problem, device, preference, candidate)?;
        preference.admit_workspace(plan.workspace_size())?;
        Ok(plan)
    }

    /// The plan within the workspace limit, or else the smallest.
    pub(crate) fn nearest(
        problem: L,
        device: Device,
        preference: Preference,
        _candidate: Option<&str>,
    ) -> Result<Self> {
        problem.check()?;
        let target = Target::new(device, preference)?;
        let engine = match target {
            Target::Cpu(_, level) => Placed::Cpu(L::Cpu::new(&problem, preference.workspace_room())?, level),
            #[cfg(feature = "cuda")]
            Target::Cuda(gpu) => Placed::Cuda(L::Cuda::new(&problem, gpu, preference, _candidate)?),
        };
        let plan = Self { problem, target, engine };
        preference.admit_backend(L::OPERATION, plan.engine().backend())?;
        Ok(plan)
    }

    /// The problem that was planned.
    pub fn problem(&self) -> &L {
        &self.problem
    }

    /// Where it runs.
    pub fn device(&self) -> Device {
        self.target.device()
    }

    /// Bytes of workspace that are enough for any run. Its contents and alignment do not matter.
    pub fn workspace_size(&self) -> usize {
        self.workspace_for(true)
    }

    /// Bytes of workspace that are enough for [`Self::forward`].
    pub fn forward_workspace_size(&self) -> usize {
        self.workspace_for(false)
    }

    pub(crate) fn engine(&self) -> &dyn Engine {
        match &self.engine {
            Placed::Cpu(engine, _) => engine,
            #[cfg(feature = "cuda")]
            Placed::Cuda(engine) => engine,
        }
    }

    pub(crate) fn workspace_for(&self, gradient: bool) -> usize {
        self.engine().workspace_size(gradient)
    }

    /// Names the code that runs.
    pub fn sku(&self) -> Sku {
        self.target.sku(L::OPERATION, self.problem.dtype(), self.engine().backend(), self.engine().variant())
    }

    /// What the arithmetic promises.
    pub fn precision_guarantee(&self) -> PrecisionGuarantee {
        self.engine().guarantee(PrecisionGuarantee::repeatable(self.problem.dtype().math(), DType::F64))
    }

    /// Computes the loss alone.
    pub fn forward(&self, batch: &L::Batch<'_>, loss: ViewMut, workspace: ViewMut, stream: &Stream) -> Result {
        self.run(batch, None, Some(loss), None, workspace, stream)
    }

    /// Computes the gradient alone, times `upstream`. It needs nothing from a forward run.
    pub fn backward(
        &self,
        batch: &L::Batch<'_>,
        upstream: View,
        gradient: ViewMut,
        workspace: ViewMut,
        stream: &Stream,
    ) -> Result {
        self.run(batch, Some(upstream), None, Some(gradient), workspace, stream)
    }

    /// Computes both for the price of [`Self::backward`]. `upstream` is one if absent.
    pub fn fused(
        &self,
        batch: &L::Batch<'_>,
        upstream: Option<View>,
        loss: ViewMut,
        gradient: ViewMut,
        workspace: ViewMut,
        stream: &Stream,
    ) -> Result {
        self.run(batch, upstream, Some(loss), Some(gradient), workspace, stream)
    }

    /// The easy call in full: one run, with a plan and a workspace of its own. With a `tuned`
    /// preference, the first call at a new size may hold a race.
    ///
    /// ```
    /// use losshead::cross_entropy::{Batch, Options, Plan, Problem};
    /// use losshead::{Preference, Request, Stream, View};
    ///
    /// let batch = Batch { input: View::from(&[0.0f32; 2]), targets: View::from(&[1]), weights: None };
    /// let mut gradient = [0.0f32; 2];
    /// let request = Request { loss: None, gradient: Some((&mut gradient).into()), upstream: Some(View::from(&[8.0f32])) };
    /// Plan::once(Problem::of(&batch, Options::default())?, &batch, request, Preference::default(), &Stream::cpu())?;
    /// assert_eq!(gradient, [4.0, -4.0]);
    /// # Ok::<(), losshead::Error>(())
    /// ```
    pub fn once(problem: L, batch: &L::Batch<'_>, request: Request, preference: Preference, stream: &Stream) -> Result {
        let Request { loss, gradient, upstream } = request;
        let plan = match preference.tuned {
            #[cfg(feature = "cuda")]
            true => crate::tune::plan(problem, preference, stream)?,
            _ => Self::new(problem, stream.device(), preference)?,
        };
        let bytes = plan.workspace_for(gradient.is_some());
        stream.with_workspace(bytes, |workspace| plan.run(batch, upstream, loss, gradient, workspace, stream))
    }

    /// What each loss's easy calls do.
    pub(crate) fn easily(
        problem: L,
        batch: &L::Batch<'_>,
        mut loss: ViewMut,
        mut gradient: Option<ViewMut>,
        stream: &Stream,
    ) -> Result {
        let request =
            Request { loss: Some(loss.reborrow()), gradient: gradient.as_mut().map(ViewMut::reborrow), upstream: None };
        Self::once(problem, batch, request, Preference::default(), stream)
    }

    fn run(
        &self,
        batch: &L::Batch<'_>,
        upstream: Option<View>,
        loss: Option<ViewMut>,
        gradient: Option<ViewMut>,
        workspace: ViewMut,
        stream: &Stream,
    ) -> Result {
        self.target.admit(stream)?;
        let problem = &self.problem;
        let (storage, input_shape) = (&[problem.dtype()], problem.input_shape());
        let input_shape = input_shape.as_ref();

        let input = L::input(batch).bind(Wanted::new("input", storage, input_shape), stream)?;
        let [upstream, loss] = self.bind_per_sample(upstream, loss, stream)?;
        let gradient =
            gradient.map(|view| view.bind(Wanted::new("gradient", storage, input_shape), stream)).transpose()?;
        let workspace = workspace.bind_workspace(self.workspace_for(gradient.is_some()), stream)?;

        let tensor = |bound: &Option<Bound>| bound.as_ref().map(|bound| bound.tensor);
        let as_rows = |tensor: Tensor| tensor.with_leading_axes(3 - input_shape.len());
        problem.with_labels(batch, stream, |labels| {
            let run = Run {
                input: as_rows(input.tensor),
                labels,
                upstream: tensor(&upstream),
                loss: tensor(&loss),
                gradient: tensor(&gradient).map(as_rows),
                workspace: workspace.tensor.address,
                window: None,
            };
            // SAFETY: `run` was bound to this problem and device, and its guards outlive the call.
            unsafe { self.run_bound(&run, stream) }
        })
    }

    /// Binds the upstream gradient and the loss.
    pub(crate) fn bind_per_sample<'s, 'a: 's>(
        &self,
        upstream: Option<View<'s>>,
        loss: Option<ViewMut<'a>>,
        stream: &'s Stream,
    ) -> Result<[Option<Bound<'s>>; 2]> {
        let (math, per_sample) = (&[self.problem.dtype().math()], [self.problem.samples()]);
        let loss_shape: &[usize] = if self.problem.reduction() == Reduction::None { &per_sample } else { &[] };
        let upstream = upstream.map(|view| {
            let shape = if matches!(view.shape(), [] | [1]) { &[] } else { loss_shape };
            view.bind(Wanted::new("upstream", math, shape), stream)
        });
        let loss = loss.map(|view| view.bind(Wanted::new("loss", math, loss_shape), stream));
        Ok([upstream.transpose()?, loss.transpose()?])
    }

    /// # Safety
    ///
    /// `run` must be bound to this plan's problem and to the stream, which is on the plan's device.
    pub(crate) unsafe fn run_bound(&self, run: &Run<L>, stream: &Stream) -> Result {
        // SAFETY: the caller's duty is the same.
        unsafe {
            match (&self.engine, &stream.0) {
                (Placed::Cpu(engine, level), Queue::Cpu) => engine.run(&self.problem, run, *level),
                #[cfg(feature = "cuda")]
                (Placed::Cuda(engine), Queue::Cuda(queue)) => queue.gpu.enter(|| engine.run(&self.problem, run, queue)),
                #[cfg(feature = "cuda")]
                _ => unreachable!("the plan is for the stream's device"),
            }
        }
    }
}

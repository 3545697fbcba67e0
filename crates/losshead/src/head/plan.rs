//! A head's problem made ready for one device.

use super::driver::Call;
use super::layout::Layout;
use super::problem::{Problem, bind, gradient_types};
use super::{HeadLoss, Layer, Request};
use crate::matmul::Storage;
use crate::tensor::{Bound, Wanted};
use crate::{
    Backend, DType, Device, LossPlan, Precision, PrecisionGuarantee, Preference, Result, Sku, Stream, ViewMut,
};

/// A head's [`Problem`] made ready for one device. It is immutable, and any number of threads and
/// streams may run it at once, each with its own workspace.
///
/// ```
/// use losshead::head::{Layer, Plan, Problem, Request};
/// use losshead::{Preference, Stream, View, cross_entropy};
///
/// let batch = cross_entropy::Batch { input: View::from(&[1.0f32, 2.0]), targets: View::from(&[0]), weights: None };
/// let layer = Layer { weight: View::from(&[0.0f32; 8]).shaped([4, 2]), bias: None };
/// let (stream, mut loss) = (Stream::cpu(), [0.0f32]);
/// let mut request = Request { loss: Some((&mut loss).into()), ..Request::default() };
/// let problem = Problem::of(cross_entropy::Problem::of(&batch, Default::default())?, layer, &mut request, &stream)?;
/// let plan = Plan::new(problem, stream.device(), Preference::default())?;
/// plan.run(&batch, layer, request, (&mut vec![0u8; plan.workspace_size()]).into(), &stream)?;
/// assert_eq!(loss, [4f32.ln()]);
/// # Ok::<(), losshead::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Plan<L: HeadLoss> {
    pub(super) problem: Problem<L>,
    pub(super) loss: LossPlan<L>,
    pub(super) layout: Layout,
    /// For the products, with their share of the workspace as its limit.
    pub(super) preference: Preference,
}

impl<L: HeadLoss> Plan<L> {
    /// Sizes the chunks to the preference's workspace limit. Its precision and tuning are the products'.
    pub fn new(problem: Problem<L>, device: Device, preference: Preference) -> Result<Self> {
        preference.admit_backend(L::HEAD, Backend::Native)?;
        let limit = preference.workspace_room();
        // The loss and the products may each take a quarter, unless the rows then find no room. Padding goes last.
        let mut plan = Self::with_share(problem, device, preference, limit / 4, true)?;
        for pads in [true, false] {
            if plan.workspace_size() > limit {
                let other = Self::with_share(problem, device, preference, 0, pads)?;
                plan = std::cmp::min_by_key(plan, other, Self::workspace_size);
            }
        }
        preference.admit_workspace(plan.workspace_size())?;
        #[cfg(feature = "cuda")]
        if let crate::target::Target::Cuda(gpu) = plan.loss.target {
            crate::moves::cuda::prepare(problem.loss.dtype(), gpu)?;
            if problem.loss.dtype() == DType::F16 {
                super::gain::cuda::prepare(gpu)?;
            }
        }
        Ok(plan)
    }

    fn with_share(
        problem: Problem<L>,
        device: Device,
        preference: Preference,
        share: usize,
        pads: bool,
    ) -> Result<Self> {
        let shared = Preference { backend: None, ..preference.with_workspace_limit(share) };
        let loss = LossPlan::nearest(problem.loss, device, shared, None)?;
        let loss_bytes = loss.workspace_for(problem.wants_gradient());
        let layout = Layout::new(&problem, device, loss_bytes, shared, preference.workspace_room(), pads)?;
        Ok(Self { problem, loss, preference: shared.with_workspace_limit(layout.products.bytes()), layout })
    }

    /// The problem that was planned.
    pub fn problem(&self) -> &Problem<L> {
        &self.problem
    }

    /// Where it runs.
    pub fn device(&self) -> Device {
        self.loss.device()
    }

    /// Bytes of workspace that a run needs. Its contents and alignment do not matter.
    pub fn workspace_size(&self) -> usize {
        self.layout.size
    }

    /// Names the code that runs, and the most rows in a chunk.
    pub fn sku(&self) -> Sku {
        let sku = self.loss.sku();
        Sku { operation: L::HEAD, variant: format!("chunks-{}.{}", self.layout.capacity, sku.variant), ..sku }
    }

    /// What the arithmetic promises. Logits and their gradient are rounded to the input's type.
    pub fn precision_guarantee(&self) -> PrecisionGuarantee {
        let dtype = self.problem.loss.dtype();
        let may_cut = dtype == DType::F32 && self.device() != Device::Cpu;
        PrecisionGuarantee {
            precision: if may_cut { self.preference.precision } else { Precision::Full },
            bit_stable: !self.preference.tuned,
            ..PrecisionGuarantee::repeatable(dtype.math(), dtype.math())
        }
    }

    /// Computes what is requested, which may be less than was planned.
    ///
    /// To drop rows, it waits for the stream and reads labels or lengths that are on a GPU. For a small problem, and
    /// while a graph is being captured, it keeps every row instead, and masks those that do not count.
    pub fn run(
        &self,
        batch: &L::Batch<'_>,
        layer: Layer,
        request: Request,
        workspace: ViewMut,
        stream: &Stream,
    ) -> Result {
        self.loss.target.admit(stream)?;
        let (Request { loss, upstream, input_gradient, weight_gradient, bias_gradient }, problem) =
            (request, &self.problem);
        let (types, shape) = ([problem.loss.dtype(), problem.loss.dtype().math()], problem.input_shape());
        let input = L::input(batch).bind(Wanted::new("input", &types[..1], &shape), stream)?;
        let wanted = Wanted::new("input_gradient", gradient_types(&types), &shape);
        let input_gradient = input_gradient.map(|view| view.bind(wanted, stream)).transpose()?;
        let layer = bind(&problem.loss, problem.hidden, layer, [weight_gradient, bias_gradient], stream)?;
        problem.admit(layer.map(|it| Storage::of(it.tensor)), input_gradient.is_some())?;
        let [upstream, loss] = self.loss.bind_per_sample(upstream, loss, stream)?;
        let workspace = workspace.bind_workspace(self.workspace_size(), stream)?;

        let tensor = |bound: &Option<Bound>| bound.as_ref().map(|bound| bound.tensor);
        problem.loss.with_labels(batch, stream, |labels| {
            let call = Call {
                plan: self,
                stream,
                input: Problem::<L>::on_grid(input.tensor),
                input_gradient: tensor(&input_gradient).map(Problem::<L>::on_grid),
                layer: layer.map(|bound| bound.tensor),
                labels,
                upstream: tensor(&upstream),
                loss: tensor(&loss),
                workspace: workspace.tensor.address,
            };
            // SAFETY: the call was bound to this problem and device, and its guards outlive it.
            unsafe { call.run() }
        })
    }

    pub(super) fn once(
        loss: L,
        batch: &L::Batch<'_>,
        layer: Layer,
        mut request: Request,
        preference: Preference,
        stream: &Stream,
    ) -> Result {
        let plan = Self::new(Problem::of(loss, layer, &mut request, stream)?, stream.device(), preference)?;
        stream.with_workspace(plan.workspace_size(), |workspace| plan.run(batch, layer, request, workspace, stream))
    }
}

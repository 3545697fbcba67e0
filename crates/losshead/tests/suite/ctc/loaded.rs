//! Puts a case on a device, runs it, and brings the results back.

use super::{Buffer, Case, Outputs, Rig};
use losshead::ctc::{Batch, Plan, Problem};
use losshead::{Reduction, Result, Stream, ViewMut};

impl Rig {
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
        let mut values = case.input.clone();
        for (sample, &length) in case.input_lengths.iter().enumerate() {
            (length as usize..frames).for_each(|padded| values[case.row(padded, sample)].fill(f64::NAN));
        }
        let (input, gradient) =
            (storage.input.spread(case.shape, values, f64::NAN), storage.gradient.unwritten(case.shape));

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
        let Case { storage, shape, .. } = self.inputs.case;
        let gradient = storage.gradient.written(shape, self.gradient.values());
        Outputs { loss: self.loss.values(), gradient }
    }
}

//! One race on a GPU: plans the candidates, checks each against the default, and times them in turns.

use super::scratch::{Scratch, Slot};
use super::verdict::disagreement;
use super::{Contest, Entry, Race, Standing};
use crate::cuda::{Graph, Queue, Track};
use crate::{Backend, DType, Device, Precision, Preference, Result, ViewMut};
use std::time::{Duration, Instant};

pub const DEFAULT: &str = "default";
const MOST_ROUNDS: usize = 9;
/// After this, no new round starts.
const PATIENCE: Duration = Duration::from_millis(150);
/// Microseconds that the runs of one trial may take in all.
const TRIAL: f64 = 500.0;

/// With `shows_all`, what the preference rules out is timed too.
pub fn run<P: Contest>(
    problem: &P,
    preference: Preference,
    queue: &Queue,
    shows_all: bool,
    progress: &mut dyn FnMut(usize, usize),
) -> Result<Race> {
    let (mut entries, plans) = field(problem, Device::Cuda(queue.gpu.ordinal), preference, shows_all)?;
    queue.gpu.set_up(|| queue.wait())?;
    Track::with(queue.gpu, |track| {
        let workspace_size = plans.iter().flatten().map(|plan| P::describe(plan).2).max().unwrap_or(0);
        let (workspace, stock) = (track.allocate(workspace_size)?, problem.stock());
        let mut heat = Heat { runs: 1, problem, scratch: Scratch::new(&stock, track)?, workspace, workspace_size };
        let default = plans[0].as_ref().expect("the default was planned");
        let expected = heat.scratch.outputs_of(|set| heat.run(default, set))?;

        let once = heat.scratch.track.time(|| heat.queue(default))?;
        heat.runs = ((TRIAL / once) as usize).clamp(1, heat.scratch.sets.len());

        let mut runners = Vec::new();
        for (index, (entry, plan)) in entries.iter_mut().zip(&plans).enumerate() {
            progress(index, plans.len());
            match plan.as_ref().map(|plan| heat.enter(plan, entry, &expected)) {
                Some(Ok(runner)) => runners.push((index, runner, Vec::new())),
                Some(Err(error)) => entry.standing = Standing::Dropped(error.to_string()),
                None => {}
            }
        }
        // They take turns, so that a change in the GPU's clock meets them all.
        let start = Instant::now();
        for _ in (0..MOST_ROUNDS).take_while(|&round| round == 0 || start.elapsed() < PATIENCE) {
            for (_, runner, times) in &mut runners {
                times.push(heat.time(runner)?);
            }
        }
        for (index, _, mut times) in runners {
            times.sort_by(f64::total_cmp);
            entries[index].microseconds = Some(times[times.len() / 2]);
        }
        progress(plans.len(), plans.len());
        Ok(Race::of(entries))
    })
}

type Field<P> = (Vec<Entry>, Vec<Option<<P as super::Tunable>::Plan>>);

/// The default, then each candidate that runs other code.
fn field<P: Contest>(problem: &P, device: Device, preference: Preference, shows_all: bool) -> Result<Field<P>> {
    let default = problem.plan(device, preference, None)?;
    let (names, lax) =
        (problem.candidates(&default)?, preference.with_precision(Precision::Reduced).with_determinism(false));
    let planned = |name: String| match problem.plan(device, preference, Some(&name)) {
        Ok(plan) => (name, Some(plan), Standing::Running),
        Err(refusal) => match shows_all.then(|| problem.plan(device, lax, Some(&name))) {
            Some(Ok(plan)) => (name, Some(plan), Standing::RuledOut(refusal.to_string())),
            Some(Err(error)) => (name, None, Standing::Dropped(error.to_string())),
            None => (name, None, Standing::Dropped(refusal.to_string())),
        },
    };
    let (mut entries, mut plans) = (Vec::<Entry>::new(), Vec::new());
    for (name, plan, standing) in
        [(DEFAULT.into(), Some(default), Standing::Running)].into_iter().chain(names.into_iter().map(planned))
    {
        let sku = plan.as_ref().map(|plan| P::describe(plan).0);
        if sku.is_none() || entries.iter().all(|entry| entry.sku != sku) {
            entries.push(Entry { name, sku, microseconds: None, error: None, standing });
            plans.push(plan);
        }
    }
    Ok((entries, plans))
}

struct Heat<'a, P> {
    problem: &'a P,
    scratch: Scratch<'a>,
    workspace: usize,
    workspace_size: usize,
    /// In a trial, each on a set of its own. It is the same for all, so that all meet the same caches.
    runs: usize,
}

/// A candidate that is ready to be timed.
struct Runner<'a, P: Contest> {
    plan: &'a P::Plan,
    /// It leaves out the host's time. cuDNN cannot be captured.
    graph: Option<Graph>,
}

impl<P: Contest> Heat<'_, P> {
    fn run(&self, plan: &P::Plan, set: &[Slot]) -> Result {
        let stream = &self.scratch.track.stream;
        // SAFETY: the track holds the workspace, and the set was made from this problem's stock.
        unsafe {
            let workspace = ViewMut::from_raw(stream.device(), DType::U8, self.workspace, self.workspace_size);
            self.problem.run(plan, set, workspace, stream)
        }
    }

    fn queue(&self, plan: &P::Plan) -> Result {
        self.scratch.sets[..self.runs].iter().try_for_each(|set| self.run(plan, set))
    }

    /// Notes how far the candidate is from the default, and drops it if that is too far.
    fn enter<'p>(&self, plan: &'p P::Plan, entry: &mut Entry, expected: &[(DType, Vec<f64>)]) -> Result<Runner<'p, P>> {
        let ((sku, guarantee, _), track) = (P::describe(plan), self.scratch.track);
        for ((dtype, found), (_, expected)) in self.scratch.outputs_of(|set| self.run(plan, set))?.iter().zip(expected)
        {
            let (error, bound) = (
                disagreement(found, expected, dtype.least_normal()),
                self.problem.tolerance(guarantee) + dtype.epsilon(),
            );
            entry.error = Some(entry.error.unwrap_or(0.0).max(error));
            if error > bound {
                entry.standing =
                    Standing::Dropped(format!("it is {error:.1e} from the default, and may be {bound:.1e}"));
            }
        }
        let graph = (sku.backend != Backend::Cudnn).then(|| track.capture(|| self.queue(plan))).transpose()?;
        Ok(Runner { plan, graph })
    }

    fn time(&self, Runner { plan, graph }: &Runner<P>) -> Result<f64> {
        let track = self.scratch.track;
        let all = track.time(|| graph.as_ref().map_or_else(|| self.queue(plan), |graph| track.launch(graph)))?;
        Ok(all / self.runs as f64)
    }
}

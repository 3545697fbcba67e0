//! The autotuner: races the ways in which a GPU can do a problem, and remembers the winner.
//!
//! Without it a fixed rule chooses, so that bits repeat across processes. [`race`] stores its
//! winner for all problems of about the same size, and a plan whose [`Preference`] is `tuned` takes that.
//!
//! ```no_run
//! use losshead::matmul::Problem;
//! use losshead::{DType, Preference, Stream, tune};
//!
//! // SAFETY: null is the default stream.
//! let stream = unsafe { Stream::from_raw(0, std::ptr::null_mut()) }?;
//! let plan = tune::plan(Problem::linear(DType::Bf16, 16, 4096, 4096), Preference::default(), &stream)?;
//! println!("{}", plan.sku());
//! # Ok::<(), losshead::Error>(())
//! ```

mod heat;
mod losses;
mod scratch;
mod store;
mod verdict;

pub(crate) use losses::Rehearsal;
pub(crate) use scratch::{Slot, Stock};
pub use store::file;
pub use verdict::{Entry, Race, Standing};

use crate::cuda::{self, Gpu};
use crate::device::Queue;
use crate::{Device, Error, PrecisionGuarantee, Preference, Result, Sku, Stream, ViewMut};

/// A problem that the tuner serves: that of a loss, or of a product.
pub trait Tunable: Copy {
    /// What planning it gives.
    type Plan;
}

/// What an operation adds to the tuner.
pub(crate) trait Contest: Tunable {
    /// The same for all problems that may share a winner. It names the versions of any libraries that race.
    fn key(&self, preference: Preference) -> Result<String>;
    /// Their names mean the same for all those problems.
    fn candidates(&self, default: &Self::Plan) -> Result<Vec<String>>;
    /// The default if there is no candidate. One that this problem lacks gives the default or an error.
    fn plan(&self, device: Device, preference: Preference, candidate: Option<&str>) -> Result<Self::Plan>;
    /// Its SKU, its guarantee and its workspace size.
    fn describe(plan: &Self::Plan) -> (Sku, PrecisionGuarantee, usize);
    fn stock(&self) -> Vec<Stock>;
    /// How far sums may differ, as a share of the greatest output, before they are rounded.
    fn tolerance(&self, guarantee: PrecisionGuarantee) -> f64;

    /// # Safety
    ///
    /// The slots must be memory on the stream's GPU that is laid out as [`Self::stock`] says.
    unsafe fn run(&self, plan: &Self::Plan, slots: &[Slot], workspace: ViewMut, stream: &Stream) -> Result;
}

/// The plan with the stored winner. If none is stored it holds a race first, unless the stream is
/// being captured or is the CPU's: then it gives the default plan.
#[allow(private_bounds, reason = "only this crate defines operations")]
pub fn plan<P: Contest>(problem: P, preference: Preference, stream: &Stream) -> Result<P::Plan> {
    let default = problem.plan(stream.device(), preference, None)?;
    let Queue::Cuda(queue) = &stream.0 else { return Ok(default) };
    let key = full_key(&problem, queue.gpu, preference)?;
    if !queue.is_capturing()? && store::find_afresh(&key).is_none() {
        match heat::run(&problem, preference, queue, false, &mut |_, _| {}) {
            Ok(race) => drop(store::insert(key.clone(), &race.entries[race.winner].name)),
            // The default plan needs no room for scratch data.
            Err(Error::OutOfMemory { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(winning_plan(&problem, stream.device(), preference, &key).unwrap_or(default))
}

/// Holds a race, stores its winner and reports on every candidate. Those that the preference
/// rules out for their precision or determinism are timed too, but cannot win.
///
/// It waits for the stream and works on scratch data of its own. `progress` is told how many
/// candidates have been checked, and of how many.
#[allow(private_bounds, reason = "only this crate defines operations")]
pub fn race<P: Contest>(
    problem: P,
    preference: Preference,
    stream: &Stream,
    mut progress: impl FnMut(usize, usize),
) -> Result<Race> {
    let Queue::Cuda(queue) = &stream.0 else {
        return Err(Error::invalid(
            "stream",
            "a stream on cpu",
            "one on a GPU: the CPU has one way to do each problem",
        ));
    };
    if queue.is_capturing()? {
        return Err(Error::invalid("stream", "one that is being captured", "one that is not: tune first"));
    }
    let mut race = heat::run(&problem, preference, queue, true, &mut progress)?;
    race.is_saved = store::insert(full_key(&problem, queue.gpu, preference)?, &race.entries[race.winner].name);
    Ok(race)
}

/// What `Plan::new` gives for a `tuned` preference. It never races.
pub(crate) fn stored_plan<P: Contest>(problem: P, device: Device, preference: Preference) -> Result<P::Plan> {
    let default = problem.plan(device, preference, None)?;
    let Device::Cuda(ordinal) = device else { return Ok(default) };
    let key = full_key(&problem, Gpu::get(ordinal)?, preference)?;
    Ok(winning_plan(&problem, device, preference, &key).unwrap_or(default))
}

/// `None` if nothing beat the default, or if a neighbour's winner does not suit this problem.
fn winning_plan<P: Contest>(problem: &P, device: Device, preference: Preference, key: &store::Key) -> Option<P::Plan> {
    let winner = store::find(key).filter(|name| name != heat::DEFAULT)?;
    problem.plan(device, preference, Some(&winner)).ok()
}

fn full_key<P: Contest>(problem: &P, gpu: &Gpu, preference: Preference) -> Result<store::Key> {
    let ((major, minor), ours) = (cuda::driver_info()?.version, env!("CARGO_PKG_VERSION"));
    let Preference { precision, deterministic, backend, workspace_limit, .. } = preference;
    let mut wishes = vec![format!("{precision:?} precision")];
    wishes.extend((!deterministic).then(|| "nondeterministic".into()));
    wishes.extend(backend.map(|backend| format!("only {backend}")));
    wishes.extend(workspace_limit.map(|limit| format!("within {limit} bytes")));
    let machine = format!("{}, sm_{}, driver {major}.{minor}, losshead {ours}", gpu.name, gpu.architecture);
    Ok([machine, format!("{}; {}", problem.key(preference)?, wishes.join(", "))])
}

/// Rounds a size up to three significant bits, so that a bucket spans a quarter of it at most.
pub(crate) fn bucket(size: usize) -> usize {
    size.next_multiple_of(1 << (size.max(4).ilog2() - 2))
}

#[cfg(test)]
mod tests {
    #[test]
    fn buckets_are_narrow() {
        assert_eq!([0, 1, 7, 8, 9, 16, 17, 1000, 1025].map(super::bucket), [0, 1, 7, 8, 10, 16, 20, 1024, 1280]);
    }
}

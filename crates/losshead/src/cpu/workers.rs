//! Shares work among threads. No result may depend on which thread does what.

use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

/// Elements that repay waking a thread.
const GRAIN: usize = 1 << 15;

/// A framework's own threads. Between its operations they spin, and would slow a second pool.
pub trait Threads: Sync {
    /// How many may work at once.
    fn count(&self) -> usize;
    /// Calls `work` `times` times, side by side or in turn. A call may come here again.
    fn repeat(&self, times: usize, work: &(dyn Fn() + Sync));
}

static FRAMEWORK: OnceLock<&dyn Threads> = OnceLock::new();
thread_local!(static IS_LENT: Cell<bool> = const { Cell::new(false) });

/// Gives all later CPU work in the process to `threads`, in place of the current rayon pool. Only the first call counts.
pub fn use_threads(threads: &'static dyn Threads) {
    FRAMEWORK.get_or_init(|| threads);
}

/// How many threads a job of this many elements can keep busy.
pub fn threads_for(elements: usize) -> usize {
    match elements / GRAIN {
        0 | 1 => 1,
        grains => grains.min(framework().map_or_else(rayon::current_num_threads, |threads| threads.count().max(1))),
    }
}

/// None on a thread that [`in_rayon`] has borrowed.
fn framework() -> Option<&'static dyn Threads> {
    FRAMEWORK.get().copied().filter(|_| !IS_LENT.get())
}

/// Runs `work` where its jobs can have jobs of their own, which in a framework's loops run in turn, and where the GEMM
/// crate finds threads. A framework's threads form a rayon pool for that long.
pub fn in_rayon(is_needed: bool, work: impl Fn() + Sync) {
    let is_rayons = || rayon::current_thread_index().is_some();
    let Some(threads) = framework().filter(|_| is_needed && !is_rayons()) else { return work() };
    let mut workers = Vec::new();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.count().max(1)).spawn_handler(|worker| {
        workers.push(worker);
        Ok(())
    });
    let outcome = Mutex::new(None);
    let caught = || drop(outcome.lock().map(|mut it| *it = Some(catch_unwind(AssertUnwindSafe(&work)))));
    // SAFETY: only the pool's workers can call it, and all that ran have returned before this function does.
    let caught = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(&caught) };
    // The pool is dropped here, so its workers stop once the work is done.
    pool.build().expect("it starts no thread").spawn(caught);
    side_by_side(workers.into_iter(), |worker| {
        // A thread cannot serve two pools.
        if !is_rayons() {
            IS_LENT.set(true);
            worker.run();
            IS_LENT.set(false);
        }
    });
    match outcome.into_inner().ok().flatten() {
        Some(result) => result.unwrap_or_else(|panic| resume_unwind(panic)),
        None => work(),
    }
}

/// Runs `work` on each job. This thread takes one.
pub fn side_by_side<Job: Send>(mut jobs: impl ExactSizeIterator<Item = Job> + Send, work: impl Fn(Job) + Sync) {
    if jobs.len() <= 1 {
        return jobs.for_each(work);
    }
    if let Some(threads) = framework() {
        let (count, jobs) = (jobs.len(), Mutex::new(jobs));
        let next = || jobs.lock().unwrap_or_else(PoisonError::into_inner).next();
        let take_jobs = || std::iter::from_fn(next).for_each(&work);
        threads.repeat(count, &take_jobs);
        // Outputs are whole even if the framework failed to start a thread.
        return take_jobs();
    }
    let (first, work) = (jobs.next(), &work);
    rayon::in_place_scope(|scope| {
        jobs.for_each(|job| scope.spawn(move |_| work(job)));
        first.into_iter().for_each(work);
    });
}

/// Covers `0..items` with calls of `work(worker, range)`. Each worker's calls come one at a time.
/// Ranges hold `run` neighbours, or fewer if a worker would otherwise get none.
pub fn share(items: usize, workers: usize, run: usize, work: impl Fn(usize, Range<usize>) + Sync) {
    let (next, run) = (AtomicUsize::new(0), run.min(items / workers).max(1));
    side_by_side(0..workers, |worker| {
        loop {
            let first = next.fetch_add(run, Ordering::Relaxed);
            if first >= items {
                break;
            }
            work(worker, first..items.min(first + run));
        }
    });
}

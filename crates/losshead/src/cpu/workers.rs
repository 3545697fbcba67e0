//! Shares work among threads. No result may depend on which thread does what.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Elements that repay waking a thread.
const GRAIN: usize = 1 << 15;

/// How many threads of the current pool a job of this many elements can keep busy.
pub fn threads_for(elements: usize) -> usize {
    match elements / GRAIN {
        0 | 1 => 1,
        grains => grains.min(rayon::current_num_threads()),
    }
}

/// Runs `work` on each job, the first on this thread and the rest on the current pool.
pub fn side_by_side<Job: Send>(mut jobs: impl ExactSizeIterator<Item = Job>, work: impl Fn(Job) + Sync) {
    let Some(first) = jobs.next() else { return };
    if jobs.len() == 0 {
        return work(first);
    }
    let work = &work;
    rayon::in_place_scope(|scope| {
        jobs.for_each(|job| scope.spawn(move |_| work(job)));
        work(first);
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

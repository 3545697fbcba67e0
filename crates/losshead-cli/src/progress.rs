//! Progress through a list of workloads, on standard error.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar on a terminal, and otherwise a line for each workload.
pub struct Progress {
    bar: ProgressBar,
    count: usize,
}

impl Progress {
    pub fn new(count: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?;
        Ok(Self { bar: ProgressBar::new(count as u64).with_style(style).with_finish(ProgressFinish::AndClear), count })
    }

    /// For one long step, whose time it shows.
    pub fn of_one(work: String) -> Result<Self> {
        let progress = Self::new(1)?;
        progress.bar.set_style(ProgressStyle::with_template("{spinner} {elapsed} {msg}")?);
        progress.bar.enable_steady_tick(std::time::Duration::from_millis(100));
        progress.start(0, work);
        Ok(progress)
    }

    pub fn start(&self, index: usize, workload: impl std::fmt::Display) {
        self.bar.set_position(index as u64);
        self.detail(workload.to_string());
        if self.bar.is_hidden() {
            eprintln!("{}/{} {workload}", index + 1, self.count);
        }
    }

    pub fn detail(&self, text: String) {
        self.bar.set_message(text);
    }
}

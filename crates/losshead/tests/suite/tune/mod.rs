//! The autotuner.

pub mod races;

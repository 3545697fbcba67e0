//! Forced alignment.

mod case;
pub mod paths;

use super::*;
pub use case::{WILDCARD, assert_matches, run};

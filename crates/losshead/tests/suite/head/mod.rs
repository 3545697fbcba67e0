//! The fused heads.

mod case;
pub mod known;
pub mod random;

use super::*;
pub use case::{Case, Inner, assert_matches};

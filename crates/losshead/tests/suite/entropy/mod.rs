//! Cross-entropy.

mod case;
pub mod known;
pub mod random;

use super::*;
pub use case::{Case, assert_matches};

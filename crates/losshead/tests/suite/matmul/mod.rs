//! Products, and quantising for them.

mod case;
pub mod cuda;
pub mod errors;
pub mod known;
pub mod quantize;
pub mod random;
mod reference;

use super::*;
pub use case::{Case, Loaded, Term};
pub use reference::{assert_all_match, assert_matches};

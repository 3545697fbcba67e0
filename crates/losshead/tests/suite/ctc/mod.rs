//! CTC.

mod case;
pub mod cuda;
pub mod cudnn;
pub mod errors;
pub mod known;
pub mod large;
mod loaded;
pub mod random;
mod reference;
pub mod special;

use super::*;
pub use case::{Case, Storage, assert_matches};

pub mod abuse;
mod call;

use super::{Buffer, FLOATS, Rig, for_cases};

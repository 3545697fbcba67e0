//! Device code that the kernels of all operations share.
//!
//! In CubeCL's words a cube is a block, a plane is a warp and a unit is a thread. Kernels take
//! plain addresses, not CubeCL's buffers: those are `__restrict__`, and of one fixed type each.

pub mod memory;
pub mod patch;
pub mod ptx;
pub mod real;
pub mod row;
pub mod softmax;
pub mod status;
pub mod team;
pub mod total;

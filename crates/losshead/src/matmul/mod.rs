//! Matrix products: `D = d_scale * activation(alpha * A B + beta * C + bias)`.
//!
//! [`Operands`] holds the terms, as row-major views with any strides. [`multiply`] is the easy
//! call. A linear layer is:
//!
//! ```
//! use losshead::matmul::{Activation, Operands, multiply};
//! use losshead::{Preference, Stream, View, ViewMut};
//!
//! let (input, weight, bias) = ([1.0f32, 2.0, 3.0], [1.0f32, 0.0, 1.0, 0.0, -1.0, 0.0], [0.5f32, 0.5]);
//! let mut output = [0.0f32; 2];
//! let mut layer = Operands::new(
//!     View::from(&input).shaped([1, 3]),
//!     View::from(&weight).shaped([2, 3]).transposed(),
//!     ViewMut::from(&mut output).shaped([1, 2]),
//! );
//! layer.bias = Some(View::from(&bias));
//! layer.activation = Activation::Relu;
//! multiply(&mut layer, Preference::default(), &Stream::cpu())?;
//! assert_eq!(output, [4.5, 0.0]);
//! # Ok::<(), losshead::Error>(())
//! ```
//!
//! A [`Plan`] lets the caller own the workspace and choose the algorithm. `docs/matmul.md` tables
//! the types and scales.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod operands;
mod plan;
mod problem;
mod product;
mod terms;
#[cfg(feature = "cuda")]
mod tuning;

pub use operands::Operands;
pub use plan::Plan;
pub use problem::{Activation, Addend, BLOCK, MAX_SIZE, Problem, Scaling, Storage};
pub(crate) use terms::Terms;

use crate::{Device, Preference, Result, Stream};
use lru::LruCache;
use std::num::NonZero;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

/// How many GPU plans [`multiply`] keeps. Each takes about two kilobytes of host memory for each part of its D.
const CACHED_PLANS: usize = 8192;

/// Computes D, with a plan and a workspace of its own. With a `tuned` preference, the first call at
/// a new size may hold a race.
pub fn multiply(operands: &mut Operands, preference: Preference, stream: &Stream) -> Result {
    let call = operands.bind(stream)?;
    let plan = shared_plan(call.problem, preference, stream.device(), Some(stream))?;
    stream.with_workspace(plan.workspace_size(), |workspace| plan.run_bound(&call, workspace, stream))
}

/// A `tuned` plan needs a stream to race on.
fn shared_plan(problem: Problem, preference: Preference, device: Device, stream: Option<&Stream>) -> Result<Arc<Plan>> {
    type Plans = LruCache<(Problem, Device, Preference), Arc<Plan>>;
    static PLANS: LazyLock<Mutex<Plans>> =
        LazyLock::new(|| Mutex::new(LruCache::new(const { NonZero::new(CACHED_PLANS).unwrap() })));
    // A CPU plan costs less than a lookup, and is made for the current pool.
    if device == Device::Cpu {
        return Plan::new(problem, device, preference).map(Arc::new);
    }
    let (key, plans) = ((problem, device, preference), || PLANS.lock().unwrap_or_else(PoisonError::into_inner));
    if let Some(plan) = plans().get(&key) {
        return Ok(plan.clone());
    }
    let (plan, is_final) = match stream.filter(|_| preference.tuned) {
        // Under capture there is no race, and a later call should hold one.
        #[cfg(feature = "cuda")]
        Some(stream) => (crate::tune::plan(problem, preference, stream)?, !stream.is_capturing()?),
        _ => (Plan::new(problem, device, preference)?, true),
    };
    let plan = Arc::new(plan);
    if is_final {
        plans().put(key, plan.clone());
    }
    Ok(plan)
}

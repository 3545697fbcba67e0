//! One planned call of cuBLASLt: its descriptors and its algorithm.

use super::parameters::{Compute, Matrix, POINTERS, Parameters, ScaleMode, data_type, pointers};
use crate::cuda::cublaslt::{Algorithm, Descriptor, Session};
use crate::cuda::{Gpu, Queue, lock};
use crate::matmul::problem::ALIGNMENT;
use crate::matmul::product::{Product, Values};
use crate::{DType, Error, Result};
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

const LISTED_ALGORITHMS: usize = 32;

#[derive(Clone)]
pub struct Gemm {
    pub parameters: Parameters,
    algorithm: Algorithm,
    descriptors: Arc<Descriptors>,
}

struct Descriptors {
    gpu: &'static Gpu,
    session: Session,
    /// With the addresses that it holds, which each run brings up to date.
    operation: Mutex<(Descriptor, [usize; POINTERS.len()])>,
    /// Of A, B and D.
    layouts: [Descriptor; 3],
    /// Only if it differs from D's: in place, they must be one descriptor.
    c_layout: Option<Descriptor>,
    preference: Descriptor,
}

impl std::fmt::Debug for Gemm {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.parameters.fmt(f)
    }
}

impl Gemm {
    /// Takes the library's favourite among the algorithms that need at most `room` bytes of workspace.
    pub fn new(parameters: Parameters, gpu: &'static Gpu, room: usize) -> Result<Self> {
        let (session, [a, b, c, d]) = (Session::of(gpu)?, parameters.matrices);
        let layout = |matrix| layout(session, matrix, parameters.batch);
        let advised = if gpu.architecture >= 90 { 32 << 20 } else { 4 << 20 };
        let descriptors = Descriptors {
            gpu,
            session,
            operation: Mutex::new((operation(session, &parameters)?, [0; _])),
            layouts: [layout(a)?, layout(b)?, layout(d)?],
            c_layout: (c != d).then(|| layout(c)).transpose()?,
            preference: preference(session, &parameters, room.min(advised))?,
        };
        let mut gemm = Self { parameters, algorithm: Algorithm::default(), descriptors: Arc::new(descriptors) };
        let none = || Error::Unsupported("the library has no algorithm for it".into());
        gemm.algorithm = *gemm.candidates(1)?.first().ok_or_else(none)?;
        Ok(gemm)
    }

    fn candidates(&self, count: usize) -> Result<Vec<Algorithm>> {
        let (it, mut operation) = (&*self.descriptors, lock(&self.descriptors.operation));
        // The heuristic looks at these addresses, and must assume no more alignment than a run has.
        point(&mut operation, self.parameters.has_pointer.map(|is_used| usize::from(is_used) * ALIGNMENT))?;
        // SAFETY: each descriptor is in its own place.
        it.gpu.set_up(|| unsafe { it.session.algorithms(&operation.0, it.layouts(), &it.preference, count) })
    }

    /// This call with each algorithm that the library offers.
    pub fn alternatives(&self) -> Result<Vec<Self>> {
        Ok(self
            .candidates(LISTED_ALGORITHMS)?
            .into_iter()
            .map(|algorithm| Self { algorithm, ..self.clone() })
            .collect())
    }

    pub fn name(&self) -> String {
        self.descriptors.session.name(&self.algorithm)
    }

    pub fn workspace_size(&self) -> usize {
        self.algorithm.workspace_size
    }

    /// # Safety
    ///
    /// The product must have these parameters and be in the GPU's memory, the workspace must be
    /// aligned and ours, and the context current.
    pub unsafe fn run(&self, product: &Product, values: &Values, workspace: usize, queue: &Queue) -> Result {
        let [batch, m, n] = product.shape;
        // SAFETY: the caller's duty is the same.
        let call = |matrices: &Product| unsafe { self.call(matrices, values, workspace, queue) };
        if batch == self.parameters.batch {
            return call(product);
        }
        (0..batch).try_for_each(|matrix| call(&product.part([matrix..matrix + 1, 0..m, 0..n])))
    }

    unsafe fn call(&self, product: &Product, values: &Values, workspace: usize, queue: &Queue) -> Result {
        let (it, mut operation) = (&*self.descriptors, lock(&self.descriptors.operation));
        point(&mut operation, pointers(product).map(|operand| operand.map_or(0, |operand| operand.address(values))))?;
        let [a, b, d] = [product.w.elements, product.a.elements, product.d].map(|operand| operand.address(values));
        // With `beta` zero C is not read. Where it has D's layout, D stands in for it.
        let c = product.c.map_or(if it.c_layout.is_none() { d } else { 0 }, |c| c.address(values));
        let (call, factors) = ((&operation.0, it.layouts(), &self.algorithm), [values.alpha, values.beta]);
        let addresses = [a, b, c, d, workspace];
        // SAFETY: the factors have the scale type, and the caller vouches for the rest.
        unsafe {
            match self.parameters.compute {
                Compute::F64 => it.session.multiply(call, factors, addresses, queue),
                _ => it.session.multiply(call, factors.map(|factor| factor as f32), addresses, queue),
            }
        }
    }
}

impl Descriptors {
    fn layouts(&self) -> [&Descriptor; 4] {
        let [a, b, d] = &self.layouts;
        [a, b, self.c_layout.as_ref().unwrap_or(d), d]
    }
}

fn point((operation, held): &mut (Descriptor, [usize; POINTERS.len()]), addresses: [usize; POINTERS.len()]) -> Result {
    for ((attribute, held), address) in POINTERS.into_iter().zip(held).zip(addresses) {
        if *held != address {
            operation.set(attribute, address)?;
            *held = address;
        }
    }
    Ok(())
}

/// It sets only what differs from the defaults, since older libraries lack some attributes.
fn operation(session: Session, parameters: &Parameters) -> Result<Descriptor> {
    const TRANSPOSES: [c_int; 2] = [3, 4];
    const EPILOGUE: c_int = 7;
    const BIAS_BATCH_STRIDE: c_int = 10;
    const FAST_ACCUMULATION: c_int = 25;
    const BIAS_TYPE: c_int = 26;
    const SCALE_MODES: [c_int; 2] = [31, 32];
    let scale_type = if parameters.compute == Compute::F64 { DType::F64 } else { DType::F32 };
    let mut operation = session.operation(parameters.compute as c_int, data_type(scale_type))?;
    for factor in 0..2 {
        operation.set(TRANSPOSES[factor], c_int::from(parameters.transposed[factor]))?;
        if parameters.scale_modes[factor] != ScaleMode::Scalar {
            operation.set(SCALE_MODES[factor], parameters.scale_modes[factor] as c_int)?;
        }
    }
    operation.set(EPILOGUE, parameters.epilogue)?;
    if let Some((dtype, batch_stride)) = parameters.bias {
        operation.set(BIAS_BATCH_STRIDE, batch_stride as i64)?;
        if parameters.matrices[0].dtype.is_fp8() {
            operation.set(BIAS_TYPE, data_type(dtype))?;
        }
    }
    if parameters.fast_accumulation {
        operation.set(FAST_ACCUMULATION, 1i8)?;
    }
    Ok(operation)
}

fn layout(session: Session, matrix: Matrix, batch: usize) -> Result<Descriptor> {
    const BATCH_COUNT: c_int = 5;
    const BATCH_STRIDE: c_int = 6;
    let mut layout = session.layout(data_type(matrix.dtype), matrix.size, matrix.leading)?;
    if batch > 1 {
        layout.set(BATCH_COUNT, batch as i32)?;
        layout.set(BATCH_STRIDE, matrix.batch_stride as i64)?;
    }
    Ok(layout)
}

fn preference(session: Session, parameters: &Parameters, room: usize) -> Result<Descriptor> {
    const MOST_WORKSPACE: c_int = 1;
    const REDUCTION_SCHEMES: c_int = 3;
    const ALIGNMENTS: [c_int; 4] = [5, 6, 7, 8];
    /// The other schemes round a split sum's parts to D's type.
    const IN_COMPUTE_TYPE: u32 = 2;
    let mut preference = session.preference()?;
    preference.set(MOST_WORKSPACE, room as u64)?;
    preference.set(REDUCTION_SCHEMES, IN_COMPUTE_TYPE)?;
    for (attribute, matrix) in ALIGNMENTS.into_iter().zip(parameters.matrices) {
        preference.set(attribute, matrix.alignment as u32)?;
    }
    Ok(preference)
}

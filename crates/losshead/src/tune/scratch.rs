//! The data that a race runs on.

use crate::cpu::math::Real;
use crate::cpu::row::Row;
use crate::cuda::Track;
use crate::tensor::Tensor;
use crate::{DType, Device, Result, View, ViewMut};
use bytemuck::{cast_slice, cast_slice_mut};
use rand::prelude::*;

/// Random values repeat after this prime number of elements.
const PERIOD: usize = 16_381;
/// A large output is compared in this many windows, spread evenly from its start to its end.
const WINDOWS: usize = 16;
const WINDOW: usize = 4096;

/// One of a problem's tensors, as flat memory.
pub enum Stock {
    /// This many random values.
    Input(DType, usize),
    /// The same at first.
    Output(DType, usize),
    /// These, over and over, to this length.
    Integers(Vec<i32>, usize),
}

impl Stock {
    fn extent(&self) -> (DType, usize) {
        match *self {
            Self::Input(dtype, len) | Self::Output(dtype, len) => (dtype, len),
            Self::Integers(_, len) => (DType::I32, len),
        }
    }

    pub fn bytes(&self) -> usize {
        self.extent().1.saturating_mul(self.extent().0.size())
    }

    /// What fills it, in words so that it is aligned, and its length in bytes.
    fn pattern(&self, rng: &mut SmallRng) -> (Vec<u64>, usize) {
        fn random<F: Real>(row: Row, len: usize, rng: &mut SmallRng) {
            let mut values: Vec<_> = (0..len).map(|_| F::of(rng.random_range(-2.0..2.0))).collect();
            // SAFETY: the row has that many elements.
            unsafe { row.write_any(&mut values, F::of(1.0)) };
        }
        if let Self::Integers(values, _) = self {
            return (bytemuck::pod_collect_to_vec(values), size_of_val(&values[..]));
        }
        let (dtype, len) = (self.extent().0, self.extent().1.min(PERIOD));
        let mut words = vec![0; len];
        if dtype == DType::F64 {
            random::<f64>(row_of(&mut words, dtype), len, rng)
        } else {
            random::<f32>(row_of(&mut words, dtype), len, rng)
        }
        (words, len * dtype.size())
    }
}

fn row_of(words: &mut [u64], dtype: DType) -> Row {
    Row::of(&Tensor { address: words.as_mut_ptr().expose_provenance(), dtype, on_host: true, strides: [0, 0, 1] }, 0, 0)
}

/// A [`Stock`] on a track.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub stock: &'a Stock,
    pub address: usize,
}

impl<'a> Slot<'a> {
    /// # Safety
    ///
    /// Its track must be on that device and outlive the view.
    pub unsafe fn view(self, device: Device) -> View<'a> {
        let (dtype, len) = self.stock.extent();
        // SAFETY: the caller vouches for the memory, whose uses are in one stream's order.
        unsafe { View::from_raw(device, dtype, self.address, len) }
    }

    /// # Safety
    ///
    /// As for [`Self::view`].
    pub unsafe fn view_mut(self, device: Device) -> ViewMut<'a> {
        let (dtype, len) = self.stock.extent();
        // SAFETY: the caller vouches for the memory, whose uses are in one stream's order.
        unsafe { ViewMut::from_raw(device, dtype, self.address, len) }
    }
}

/// Sets of a problem's tensors, to be used in turn so that no cache holds them.
pub struct Scratch<'a> {
    pub track: &'a Track,
    pub sets: Vec<Vec<Slot<'a>>>,
    patterns: Vec<(Vec<u64>, usize)>,
}

impl<'a> Scratch<'a> {
    pub fn new(stock: &'a [Stock], track: &'a mut Track) -> Result<Self> {
        const FOOTPRINT: usize = 128 << 20;
        const MOST_SETS: usize = 16;
        let bytes = stock.iter().map(Stock::bytes).fold(1, usize::saturating_add);
        let mut set =
            |_| stock.iter().map(|stock| Ok(Slot { stock, address: track.allocate(stock.bytes())? })).collect();
        let sets = (0..FOOTPRINT.div_ceil(bytes).min(MOST_SETS)).map(&mut set).collect::<Result<_>>()?;
        let rng = &mut SmallRng::seed_from_u64(0);
        let scratch = Self { track, sets, patterns: stock.iter().map(|stock| stock.pattern(rng)).collect() };
        scratch.sets.iter().try_for_each(|set| scratch.fill(set, |_| true))?;
        Ok(scratch)
    }

    fn fill(&self, set: &[Slot], is_chosen: impl Fn(&Stock) -> bool) -> Result {
        set.iter().zip(&self.patterns).filter(|(slot, _)| is_chosen(slot.stock)).try_for_each(
            |(slot, (words, bytes))| {
                // SAFETY: the track allocated that much for the slot.
                unsafe { self.track.fill(slot.address, slot.stock.bytes(), &cast_slice(words)[..*bytes]) }
            },
        )
    }

    /// Runs `work` on the first set as it was at the start. Returns a sample of each output, with its type.
    pub fn outputs_of(&self, work: impl FnOnce(&[Slot]) -> Result) -> Result<Vec<(DType, Vec<f64>)>> {
        let is_output = |stock: &Stock| matches!(stock, Stock::Output(..));
        self.fill(&self.sets[0], is_output)?;
        work(&self.sets[0])?;
        self.sets[0].iter().filter(|slot| is_output(slot.stock)).map(|slot| self.sample(slot)).collect()
    }

    fn sample(&self, slot: &Slot) -> Result<(DType, Vec<f64>)> {
        fn widened<F: Real>(row: Row, len: usize) -> Vec<f64> {
            let mut values = vec![F::of(0.0); len];
            // SAFETY: the row has that many elements.
            unsafe { row.read_any(&mut values) };
            values.into_iter().map(F::widened).collect()
        }
        let (dtype, len) = slot.stock.extent();
        let (windows, window) = if len <= WINDOWS * WINDOW { (usize::from(len > 0), len) } else { (WINDOWS, WINDOW) };
        let (mut words, bytes) = (vec![0u64; windows * window], window * dtype.size());
        for index in 0..windows {
            let first = (len - window) * index / (windows - 1).max(1);
            // SAFETY: the window is within the slot.
            unsafe {
                self.track.read(
                    slot.address + first * dtype.size(),
                    &mut cast_slice_mut(&mut words)[index * bytes..][..bytes],
                )
            }?;
        }
        let (row, count) = (row_of(&mut words, dtype), windows * window);
        Ok((dtype, if dtype == DType::F64 { widened::<f64>(row, count) } else { widened::<f32>(row, count) }))
    }
}

//! FP8 conversions without branches, so that loops of them become vector code. `float8`'s do not.

const F32_FRACTION: u32 = 23;
const F32_BIAS: u32 = 127;
const NAN: u32 = 0x7f;

#[derive(Clone, Copy)]
pub struct Format {
    fraction: u32,
    bias: u32,
    /// The bits of the greatest finite number.
    greatest: u32,
    has_infinity: bool,
}

pub const E4M3: Format = Format { fraction: 3, bias: 7, greatest: 0x7e, has_infinity: false };
pub const E5M2: Format = Format { fraction: 2, bias: 15, greatest: 0x7b, has_infinity: true };

impl Format {
    /// A float whose last place is the least subnormal, so that its low bits count those.
    #[inline(always)]
    fn counter(self) -> f32 {
        f32::from_bits((F32_BIAS + F32_FRACTION + 1 - self.bias - self.fraction) << F32_FRACTION)
    }

    /// The f32 bits of a normal magnitude.
    #[inline(always)]
    fn rebiased(self, magnitude: u32) -> u32 {
        (magnitude + ((F32_BIAS - self.bias) << self.fraction)) << (F32_FRACTION - self.fraction)
    }

    #[inline(always)]
    pub fn widen(self, byte: u8) -> f32 {
        let (sign, magnitude) = (u32::from(byte) >> 7 << 31, u32::from(byte) & 0x7f);
        let subnormal = (f32::from_bits(self.counter().to_bits() | magnitude) - self.counter()).to_bits();
        let finite = if magnitude >> self.fraction == 0 { subnormal } else { self.rebiased(magnitude) };
        let special = if self.has_infinity && magnitude == self.greatest + 1 { f32::INFINITY } else { f32::NAN };
        f32::from_bits(sign | if magnitude > self.greatest { special.to_bits() } else { finite })
    }

    /// Rounds to nearest, ties to even. As on a GPU, anything too large becomes the greatest finite number.
    #[inline(always)]
    pub fn narrow(self, value: f32) -> u8 {
        let (bits, dropped) = (value.abs().to_bits().min(self.rebiased(self.greatest)), F32_FRACTION - self.fraction);
        let subnormal = (f32::from_bits(bits) + self.counter()).to_bits();
        let rounded = bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1);
        let normal = rounded.wrapping_sub(self.rebiased(0)) >> dropped;
        let finite = if bits < self.rebiased(1 << self.fraction) { subnormal } else { normal };
        (if value.is_nan() { NAN } else { finite | value.to_bits() >> 31 << 7 }) as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use float8::{F8E4M3, F8E5M2};

    fn same(a: f32, b: f32) -> bool {
        a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
    }

    #[test]
    fn conversions_agree_with_float8() {
        for byte in 0..=u8::MAX {
            assert!(same(E4M3.widen(byte), F8E4M3::from_bits(byte).to_f32()), "{byte}");
            assert!(same(E5M2.widen(byte), F8E5M2::from_bits(byte).to_f32()), "{byte}");
        }
        // Every tie, and the floats on each side of it.
        for value in
            (0..=u32::from(u16::MAX)).flat_map(|high| [0, 1, 0xffff].map(|low| f32::from_bits(high << 16 | low)))
        {
            assert!(same(E4M3.widen(E4M3.narrow(value)), F8E4M3::from_f32(value).to_f32()), "{value}");
            assert!(same(E5M2.widen(E5M2.narrow(value)), F8E5M2::from_f32(value).to_f32()), "{value}");
        }
    }
}

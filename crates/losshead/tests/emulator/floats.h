// Narrow floats by their definitions, for the kernels and for the stand-in for cuBLASLt.
#pragma once
#include <cmath>

struct Format {
  int exponent_bits, fraction_bits;
  // If not zero, anything larger becomes this.
  double saturation;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  unsigned sign() const { return 1u << (exponent_bits + fraction_bits); }

  double widen(unsigned bits) const {
    unsigned exponent = (bits & (sign() - 1)) >> fraction_bits, fraction = bits & ((1 << fraction_bits) - 1);
    double value = std::ldexp(fraction + (exponent ? 1 << fraction_bits : 0), int(exponent ? exponent : 1) - bias() - fraction_bits);
    // E4M3 has no infinity, and one NaN.
    if (exponent_bits == 4 ? value > saturation : int(exponent) == 2 * bias() + 1) value = fraction ? NAN : INFINITY;
    return bits & sign() ? -value : value;
  }

  unsigned narrow(double x) const {
    if (x != x) return sign() - 1;
    double size = std::fmin(std::fabs(x), saturation ? saturation : std::ldexp(2, bias()));
    int exponent = size < std::ldexp(1, 1 - bias()) ? 1 - bias() : std::ilogb(size);
    unsigned units = std::rint(std::ldexp(size, fraction_bits - exponent));
    return (std::signbit(x) ? sign() : 0) | (((exponent + bias() - 1) << fraction_bits) + units);
  }
};
constexpr Format E4M3{4, 3, 448}, E5M2{5, 2, 57344}, HALF{5, 10, 0}, BRAIN{8, 7, 0};

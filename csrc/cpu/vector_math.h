// exp, sigmoid and tanh on vectors. NaN gives NaN, and infinities give the limits.
//
// The errors stated are for float32 elements. Where results are rounded to bfloat16, they are within 2^-10.
#pragma once

#include "cpu/elements.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

// e^x = 2^n (1 + fraction), where n is the integer nearest x / ln 2.
struct Exponential {
  Vec fraction;
  Bits n;  // in the place of a float's exponent

  // For |x| < 90.
  VTGFAST_INLINE explicit Exponential(Vec x) {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
    constexpr float kRounder = 12582912.0f;
    const Vec shifted = x * 1.44269504f + kRounder;
    const Vec whole = shifted - kRounder;
    n = reinterpret_cast<Bits>(shifted) << 23;

    if (!kIsFloat32) {
      const Vec r = x - whole * 0.693147181f;
      fraction = (r * 0.167005840f + 0.503683570f) * (r * r) + r;
      return;
    }
    // ln 2 in two parts. The first has 12 bits, so its product is exact even without a fused multiply-add.
    const Vec r = (x - whole * 0.693115234375f) - whole * 3.19461849e-5f;
    // A minimax fit of e^r - 1 on |r| <= ln 2 / 2, with a relative error of 1.4e-8.
    Vec series = r * 1.38825097e-3f + 8.36658012e-3f;
    series = series * r + 4.16672006e-2f;
    series = series * r + 1.66665435e-1f;
    series = series * r + 4.99999970e-1f;
    fraction = series * (r * r) + r;
  }

  // 2^(n + offset). A power of -127 gives 0, and one of 128 gives infinity.
  VTGFAST_INLINE Vec power_of_two(int offset) const {
    return reinterpret_cast<Vec>(n + (static_cast<uint32_t>(127 + offset) << 23));
  }
};

VTGFAST_INLINE Vec clamp(Vec x, float low, float high) {
  return smaller(broadcast(high), larger(broadcast(low), x));
}

// Within 1.5 units in the last place. Results under 1.7e-38 may be 0.
VTGFAST_INLINE Vec exp(Vec x) {
  const Exponential e(clamp(x, -87.5f, 89.5f));
  // Half the power, since 2^128 is no float although 0.8 * 2^128 is.
  return (e.fraction * 2.0f + 2.0f) * e.power_of_two(-1);
}

// For x of 1 or more. With AVX-512, a division takes as long as twenty multiplications.
VTGFAST_INLINE Vec reciprocal(Vec x) {
#ifdef __AVX512F__
  const Vec rough = _mm512_maskz_rcp14_ps(0xffff, x);
  // One step of Newton's. The bound replaces the NaN that an infinite x makes.
  return kIsFloat32 ? rough + rough * smaller(1.0f - x * rough, broadcast(1.0f)) : rough;
#else
  return 1.0f / x;
#endif
}

VTGFAST_INLINE Vec divide(Vec a, Vec b) {
#ifdef __AVX512F__
  return a * reciprocal(b);
#else
  return a / b;
#endif
}

// Within 3 units in the last place. Results under 1.2e-38 may be 0.
VTGFAST_INLINE Vec sigmoid(Vec x) {
  const Vec below = 1.0f + exp(-x);
  return kIsFloat32 ? 1.0f / below : reciprocal(below);  // the exponential hides a division
}

// Within 4 units in the last place, near 0 too: it is m / (m + 2) for m = e^2x - 1, found without cancelling.
VTGFAST_INLINE Vec tanh(Vec x) {
  const Exponential e(clamp(x + x, -20.0f, 20.0f));
  const Vec power = e.power_of_two(0);
  const Vec m = e.fraction * power + (power - 1.0f);
  return kIsFloat32 ? m / (m + 2.0f) : m * reciprocal(m + 2.0f);
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET

// Reading float16 and bfloat16, with no instruction that only some processors have.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

VTGFAST_INLINE Bits load_halves(const uint16_t* source, int lanes) {
  using Halves = uint16_t __attribute__((vector_size(kLanes * sizeof(uint16_t))));
  Halves halves{};
  std::memcpy(&halves, source, lanes * sizeof(uint16_t));
  return __builtin_convertvector(halves, Bits);
}

// No step makes a subnormal float, which the kernels would flush.
VTGFAST_INLINE Vec from_float16(Bits half) {
  constexpr uint32_t kExponent = 0x1f << 23, kRebias = (127 - 15) << 23;
  const Bits shifted = (half & 0x7fff) << 13, exponent = shifted & kExponent, normal = shifted + kRebias;
  const Bits subnormal = reinterpret_cast<Bits>(reinterpret_cast<Vec>(normal + (1 << 23)) - 0x1p-14f);
  const Bits size = exponent == kExponent ? normal + kRebias : exponent == 0 ? subnormal : normal;
  return reinterpret_cast<Vec>(size | (half & 0x8000) << 16);
}

// Copies `count` elements, from the `first`th on, as floats. `out` has room for whole vectors.
inline void widen_row(const void* source, FloatType type, int64_t first, int64_t count, float* out) {
  if (type == FloatType::kFloat32) {
    const float* floats = static_cast<const float*>(source) + first;
    return for_each_vector(count, [=](int64_t at, int lanes) { store(out + at, load(floats + at, lanes)); });
  }
  const uint16_t* halves = static_cast<const uint16_t*>(source) + first;
  for_each_vector(count, [=](int64_t at, int lanes) {
    const Bits half = load_halves(halves + at, lanes);
    store(out + at, type == FloatType::kFloat16 ? from_float16(half) : reinterpret_cast<Vec>(half << 16));
  });
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET

// Vectors of 16-bit numbers, and reading float16 and bfloat16 on any processor.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

using Halves = uint16_t __attribute__((vector_size(kLanes * sizeof(uint16_t))));
typedef Halves UnalignedHalves __attribute__((aligned(sizeof(uint16_t))));

// These two touch only the first `lanes` elements; the others load as 0.
VTGFAST_INLINE Halves load_narrow(const uint16_t* source, int lanes) {
  if (__builtin_expect(lanes == kLanes, 1)) return *reinterpret_cast<const UnalignedHalves*>(source);
#ifdef __AVX512BW__
  return reinterpret_cast<Halves>(_mm256_maskz_loadu_epi16((1u << lanes) - 1, source));
#endif
  Halves halves{};
  std::memcpy(&halves, source, lanes * sizeof(uint16_t));
  return halves;
}

VTGFAST_INLINE void store_halves(uint16_t* target, Halves halves, int lanes) {
  if (__builtin_expect(lanes == kLanes, 1)) return void(*reinterpret_cast<UnalignedHalves*>(target) = halves);
#ifdef __AVX512BW__
  return _mm256_mask_storeu_epi16(target, (1u << lanes) - 1, reinterpret_cast<__m256i>(halves));
#endif
  std::memcpy(target, &halves, lanes * sizeof(uint16_t));
}

VTGFAST_INLINE Bits zero_extend(Halves halves) {
#ifdef __AVX512F__  // where GCC would convert each half of the vector by itself
  return reinterpret_cast<Bits>(_mm512_maskz_cvtepu16_epi32(0xffff, reinterpret_cast<__m256i>(halves)));
#endif
  return __builtin_convertvector(halves, Bits);
}

VTGFAST_INLINE Bits load_halves(const uint16_t* source, int lanes) {
  return zero_extend(load_narrow(source, lanes));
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

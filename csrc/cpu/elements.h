// `Element` is the type of an op's inputs and results: bfloat16 in the sets compiled with VTGFAST_BFLOAT16,
// and otherwise float. Either loads as a vector of floats.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <vector>

#include "cpu/halves.h"
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

#ifdef VTGFAST_BFLOAT16
using Element = BFloat16;

// To the nearest, and to the even one of two. A subnormal number becomes 0.
VTGFAST_INLINE Halves to_bfloat16(Vec x) {
#ifdef __AVX512BF16__
  return reinterpret_cast<Halves>(_mm512_cvtneps_pbh(x));
#else
  const Bits bits = reinterpret_cast<Bits>(x), rounded = bits + 0x7fff + (bits >> 16 & 1);
  const Bits kept = x != x ? bits | 0x400000 : (bits & 0x7f800000) == 0 ? bits & 0x80000000 : rounded;
  return __builtin_convertvector(kept >> 16, Halves);
#endif
}

VTGFAST_INLINE Vec load(const BFloat16* source, int lanes = kLanes) {
  return reinterpret_cast<Vec>(load_halves(&source->bits, lanes) << 16);
}

VTGFAST_INLINE void store(BFloat16* target, Vec x, int lanes = kLanes) {
  store_halves(&target->bits, to_bfloat16(x), lanes);
}

VTGFAST_INLINE float to_float(const BFloat16& x) {
  const uint32_t bits = uint32_t{x.bits} << 16;
  float wide;
  std::memcpy(&wide, &bits, sizeof(wide));
  return wide;
}

// The nearest that an element can hold.
VTGFAST_INLINE Vec as_element(Vec x) { return reinterpret_cast<Vec>(zero_extend(to_bfloat16(x)) << 16); }
#else
using Element = float;
VTGFAST_INLINE float to_float(float x) { return x; }
VTGFAST_INLINE Vec as_element(Vec x) { return x; }
#endif

constexpr bool kIsFloat32 = std::is_same_v<Element, float>;

template <typename Float>
VTGFAST_INLINE void add_to(Float* target, Vec x, int lanes = kLanes) {
  store(target, load(target, lanes) + x, lanes);
}

template <typename From, typename To>
VTGFAST_INLINE void copy_row(const From* source, int64_t count, To* target) {
  for_each_vector(count, [=](int64_t at, int lanes) { store(target + at, load(source + at, lanes), lanes); });
}

template <typename Float>
VTGFAST_INLINE void zero_row(Float* target, int64_t count) {
  if (count > 0) std::memset(target, 0, count * sizeof(Float));
}

// `count` elements as floats, then zeros up to `size`. A null `source` is all zeros.
inline std::vector<float> widened(const Element* source, int64_t count, int64_t size = 0) {
  std::vector<float> floats(std::max(count, size));
  if (source) copy_row(source, count, floats.data());
  return floats;
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET

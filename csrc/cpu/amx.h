// A 32 x 32 tile of a bfloat16 product in AMX's registers; or, compiled without AMX, in an emulation of them.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/simd.h"

namespace vtgfast::cpu::VTGFAST_TARGET::matrix_unit {

// Each of the eight registers has this many rows, and as many floats or pairs of bfloat16 in a row.
constexpr int kSide = 16;

#ifdef __AMX_BF16__
// oneDNN shares the threads and has shapes of its own, so ours are set for each use.
inline void claim() {
  alignas(64) static constexpr struct {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes;
  // GCC's intrinsics do not tell the optimiser which memory they read.
  asm volatile("ldtilecfg %0" ::"m"(kShapes));
}
inline void release() { _tile_release(); }

template <int kTo>
VTGFAST_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTo));
}
template <int kTo>
VTGFAST_INLINE void load(const float* rows, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(kTo) : "memory");
}
template <int kFrom>
VTGFAST_INLINE void store(float* rows, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(rows), "r"(stride), "i"(kFrom) : "memory");
}
template <int kSums, int kLeft, int kRight>
VTGFAST_INLINE void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}
#else
inline thread_local Vec registers[8][kSide];
inline void claim() {}
inline void release() {}

template <int kTo>
void zero() {
  std::fill_n(registers[kTo], kSide, Vec{});
}
template <int kTo>
void load(const float* rows, int64_t stride) {
  for (int r = 0; r < kSide; ++r) registers[kTo][r] = VTGFAST_TARGET::load(rows + r * stride);
}
template <int kFrom>
void store(float* rows, int64_t stride) {
  for (int r = 0; r < kSide; ++r) VTGFAST_TARGET::store(rows + r * stride, registers[kFrom][r]);
}
template <int kSums, int kLeft, int kRight>
void multiply_add() {
  for (int r = 0; r < kSide; ++r) {
    for (int k = 0; k < kSide; ++k) {
      const Bits left = Bits{} + reinterpret_cast<Bits>(registers[kLeft][r])[k];
      registers[kSums][r] =
          add_pair_products(registers[kSums][r], left, reinterpret_cast<Bits>(registers[kRight][k]));
    }
  }
}
#endif

// `a` is [16 kHalves, depth] and `b` [depth, 32], in pairs; `depth` is a multiple of 16. `sums` has 32
// columns.
template <int kHalves>
VTGFAST_INLINE void multiply(const float* a, int64_t stride, const float* b, int64_t depth, float* sums) {
  constexpr int kWidth = 2 * kSide;
  zero<0>(), zero<1>();
  if (kHalves == 2) zero<2>(), zero<3>();
  for (int64_t k = 0; k < depth; k += kSide) {
    load<4>(a + k, stride);
    load<6>(b + k * kWidth, kWidth);
    multiply_add<0, 4, 6>();
    load<7>(b + k * kWidth + kSide, kWidth);
    multiply_add<1, 4, 7>();
    if (kHalves == 1) continue;
    load<5>(a + kSide * stride + k, stride);
    multiply_add<2, 5, 6>();
    multiply_add<3, 5, 7>();
  }
  store<0>(sums, kWidth), store<1>(sums + kSide, kWidth);
  if (kHalves == 2) store<2>(sums + kSide * kWidth, kWidth), store<3>(sums + kSide * kWidth + kSide, kWidth);
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET::matrix_unit

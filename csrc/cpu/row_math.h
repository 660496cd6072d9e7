// Arithmetic on single rows of floats.
#pragma once

#include <cmath>

#include "cpu/gemm.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

// The sum of the vectors `term(offset, lanes)` over [0, count), in four chains to hide an addition's latency.
template <typename Term>
VTGFAST_INLINE float sum_over(int64_t count, const Term& term) {
  Vec a{}, b{}, c{}, d{};
  int64_t at = 0;
  for (; at + 4 * kLanes <= count; at += 4 * kLanes) {
    a += term(at, kLanes);
    b += term(at + kLanes, kLanes);
    c += term(at + 2 * kLanes, kLanes);
    d += term(at + 3 * kLanes, kLanes);
  }
  for_each_vector(count - at, [&](int64_t offset, int lanes) { a += term(at + offset, lanes); });
  return sum_of((a + b) + (c + d));
}

template <typename Float>
VTGFAST_INLINE float dot(const Float* a, const float* b, int64_t count) {
  return sum_over(count, [=](int64_t at, int lanes) { return load(a + at, lanes) * load(b + at, lanes); });
}

struct Moments {
  float mean, scale;  // LayerNorm gives (x - mean) * scale
};

VTGFAST_INLINE Moments moments_of(const float* row, int64_t count, float epsilon = 1e-5f) {
  const float mean = sum_over(count, [=](int64_t at, int lanes) { return load(row + at, lanes); }) / count;
  const float squares = sum_over(count, [=](int64_t at, int lanes) {
    const Vec centred = lane_numbers() < lanes ? load(row + at, lanes) - mean : Vec{};
    return centred * centred;
  });
  return {mean, 1 / std::sqrt(squares / count + epsilon)};
}

// target += factor * source
template <typename Float>
VTGFAST_INLINE void add_row(const Float* source, int64_t count, float* target, float factor = 1) {
  for_each_vector(
      count, [=](int64_t at, int lanes) { add_to(target + at, factor * load(source + at, lanes), lanes); });
}

// out = factor * row, which may be the same memory
template <typename Float>
VTGFAST_INLINE void scale_row(const float* row, int64_t count, float factor, Float* out) {
  for_each_vector(count,
                  [=](int64_t at, int lanes) { store(out + at, factor * load(row + at, lanes), lanes); });
}

// out = the sum of factors[i] * rows[picks[i]], over `count` picks
template <typename Float>
void combine_rows(ConstRows rows, const int32_t* picks, const float* factors, int64_t count, int64_t width,
                  Float* out) {
  constexpr int kVectors = 4;
  int64_t first = 0;
  for (; first + kVectors * kLanes <= width; first += kVectors * kLanes) {
    Vec sums[kVectors] = {};
    for (int64_t i = 0; i < count; ++i) {
      const float* row = rows[picks[i]] + first;
      for (int v = 0; v < kVectors; ++v) sums[v] += factors[i] * load(row + v * kLanes);
    }
    for (int v = 0; v < kVectors; ++v) store(out + first + v * kLanes, sums[v]);
  }
  for_each_vector(width - first, [&](int64_t at, int lanes) {
    Vec sum{};
    for (int64_t i = 0; i < count; ++i) sum += factors[i] * load(rows[picks[i]] + first + at, lanes);
    store(out + first + at, sum, lanes);
  });
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET

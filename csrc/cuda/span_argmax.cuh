// span_argmax: a block a sample, O(T) for any window.
//
// The ends are cut into segments as long as the window. A window then covers the tail of one segment and the
// head of the next, so its maximum follows from two segmented scans. NaN stands for "no real frame".
#pragma once

#include "cuda/device.cuh"

namespace vtgfast::cuda {
namespace {

constexpr int kSpanThreads = 512;
constexpr int kSpanItems = 8;  // frames a thread, in one tile
constexpr int64_t kNoFrame = INT64_MAX;

// Opposite infinities give -inf.
VTGFAST_DEVICE float pair_score(float start, float end) { return fmaxf(start + end, -INFINITY); }

// A thread's frames, with NaN in padding and past the end. NaN on a real frame sets `broken`.
template <typename T, int V>
VTGFAST_DEVICE Floats<kSpanItems> load_frames(const SpanArgmax& a, const void* scores, int64_t row,
                                              int64_t from, bool& broken) {
  Floats<kSpanItems> items;
#pragma unroll
  for (int i = 0; i < kSpanItems; i += V) {
    const int64_t at = row + least(from + i, a.frames - V);
    const Floats<V> values = load<T, V>(scores, at);
    Pack<bool, V> mask = {};
    if (a.mask) mask = *reinterpret_cast<const Pack<bool, V>*>(a.mask + at);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const bool real = from + i < a.frames && (!a.mask || mask[v]);
      broken |= real && values[v] != values[v];
      items[i + v] = real ? values[v] : NAN;
    }
  }
  return items;
}

// The running maximum that reaches this thread from earlier threads and tiles. `value` is the maximum of the
// thread's own frames since its last segment start, and `restarts` says if it has one.
VTGFAST_DEVICE float incoming_maximum(float value, int restarts, float& carry) {
  __shared__ float warp_value[kSpanThreads / kWarp];
  __shared__ int warp_restarts[kSpanThreads / kWarp];
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, value, step);
    const int earlier_restarts = __shfl_up_sync(kAllLanes, restarts, step);
    if (!restarts) value = fmaxf(value, earlier);
    restarts |= earlier_restarts;
  }
  if (lane() == kWarp - 1) warp_value[warp()] = value, warp_restarts[warp()] = restarts;
  __syncthreads();
  float before_warp = carry;
#pragma unroll 4
  for (int w = 0; w < static_cast<int>(blockDim.x / kWarp); ++w) {
    if (w == warp()) before_warp = carry;
    carry = warp_restarts[w] ? warp_value[w] : fmaxf(carry, warp_value[w]);
  }
  __syncthreads();  // the next tile writes the warps' values again
  const float previous = __shfl_up_sync(kAllLanes, restarts ? value : fmaxf(value, before_warp), 1);
  return lane() == 0 ? before_warp : previous;
}

// Bit i is set if frame `from + i` is the first of a segment, for i up to kSpanItems inclusive.
VTGFAST_DEVICE unsigned segment_starts(int64_t from, int64_t window) {
  unsigned bits = 0;
  for (int64_t i = (window - from % window) % window; i <= kSpanItems; i += window) bits |= 1u << i;
  return bits;
}

// prefix[e] is the largest end from the first frame of e's segment to e. The next scan's barriers
// order these writes before any read.
template <typename T, int V>
VTGFAST_DEVICE void write_prefix_maxima(const SpanArgmax& a, int64_t row, bool& broken) {
  float carry = NAN;
  for (int64_t tile = 0; tile < a.frames; tile += blockDim.x * kSpanItems) {
    const int64_t from = tile + threadIdx.x * kSpanItems;
    const Floats<kSpanItems> ends = load_frames<T, V>(a, a.end, row, from, broken);
    const unsigned restarts = segment_starts(from, a.window) & ((1u << kSpanItems) - 1);
    float running = NAN;
#pragma unroll
    for (int i = 0; i < kSpanItems; ++i) running = restarts >> i & 1 ? ends[i] : fmaxf(running, ends[i]);
    running = incoming_maximum(running, restarts != 0, carry);
#pragma unroll
    for (int i = 0; i < kSpanItems; ++i) {
      running = restarts >> i & 1 ? ends[i] : fmaxf(running, ends[i]);
      if (from + i < a.frames) a.prefix[row + from + i] = running;
    }
  }
}

// The smallest start of a best pair; kNoFrame if there is no pair, and -1 if a real frame holds NaN.
// Rounding keeps order, so a start's best sum is the one with its largest end.
template <typename T, int V>
VTGFAST_DEVICE int64_t find_first(const SpanArgmax& a, int64_t row, float& score) {
  bool broken = false;
  if (a.prefix) write_prefix_maxima<T, V>(a, row, broken);

  const int64_t tile_size = blockDim.x * kSpanItems;
  float carry = NAN, best = -INFINITY;
  int64_t first = kNoFrame;
  for (int64_t tile = ceil_div(a.frames, tile_size) * tile_size; tile > 0; tile -= tile_size) {
    // This scan runs backwards, so thread 0 has the last frames.
    const int64_t from = tile - (threadIdx.x + 1) * kSpanItems;
    const Floats<kSpanItems> ends = load_frames<T, V>(a, a.end, row, from, broken);
    const Floats<kSpanItems> starts = load_frames<T, V>(a, a.start, row, from, broken);
    const unsigned restarts = a.prefix ? segment_starts(from, a.window) >> 1 : 0;
    float running = NAN;
#pragma unroll
    for (int i = kSpanItems - 1; i >= 0; --i) running = restarts >> i & 1 ? ends[i] : fmaxf(running, ends[i]);
    running = incoming_maximum(running, restarts != 0, carry);

    // A window that is cut short inside the last segment has no head to add.
    const int64_t last_segment = a.prefix ? (a.frames - 1) / a.window * a.window : 0;
#pragma unroll
    for (int i = kSpanItems - 1; i >= 0; --i) {
      const float after = running;
      running = restarts >> i & 1 ? ends[i] : fmaxf(running, ends[i]);
      float end = a.strict ? after : running;
      const int64_t nearest = from + i + a.strict;
      if (nearest < last_segment) end = fmaxf(end, a.prefix[row + least(nearest + a.window, a.frames) - 1]);
      const float sum = pair_score(starts[i], end);
      if (starts[i] == starts[i] && end == end && sum >= best) best = sum, first = from + i;
    }
  }
  if (a.window == 0) first = kNoFrame;
  score = block_reduce<Max>(best);
  return block_reduce<Min>(broken ? int64_t{-1} : best == score ? first : kNoFrame);
}

template <typename T, int V>
__global__ void __launch_bounds__(kSpanThreads) span_argmax_kernel(const SpanArgmax a) {
  for (int64_t sample = blockIdx.x; sample < a.batch; sample += gridDim.x) {
    const int64_t row = sample * a.frames;
    float score;
    const int64_t first = find_first<T, V>(a, row, score);
    if (first < 0 || first == kNoFrame) {
      if (threadIdx.x == 0) {
        a.first[sample] = a.last[sample] = -1;
        a.score[sample] = first < 0 ? NAN : -INFINITY;
      }
      continue;
    }

    // A smaller end may round to the same sum, so compare sums.
    const float start = load_one<T>(a.start, row + first);
    const int64_t nearest = first + a.strict, stop = least(nearest + a.window, a.frames);
    int64_t last = kNoFrame;
    bool broken = false;
    for (int64_t from = nearest / V * V + threadIdx.x * kSpanItems; from < stop;
         from += blockDim.x * kSpanItems) {
      const Floats<kSpanItems> ends = load_frames<T, V>(a, a.end, row, from, broken);
#pragma unroll
      for (int i = 0; i < kSpanItems; ++i) {
        const bool allowed = from + i >= nearest && from + i < stop && ends[i] == ends[i];
        if (allowed && pair_score(start, ends[i]) == score) last = least(last, from + i);
      }
    }
    last = block_reduce<Min>(last);
    if (threadIdx.x == 0) {
      a.first[sample] = first;
      a.last[sample] = last;
      // Only the sign of a zero can differ from `score`.
      a.score[sample] = score == 0 ? start + load_one<T>(a.end, row + last) : score;
    }
  }
}

}  // namespace
}  // namespace vtgfast::cuda

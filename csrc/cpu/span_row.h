// One sample of a span search, and what span_argmax and span_topk both ask of it.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

struct Span {
  int64_t start, end;
  float score;
};
constexpr Span kNoSpan{-1, -1, -kInfinity};
constexpr Span kBrokenSpan{-1, -1, std::numeric_limits<float>::quiet_NaN()};

inline void write_span(const Spans& spans, int64_t place, Span span) {
  spans.start[place] = span.start;
  spans.end[place] = span.end;
  spans.score[place] = span.score;
}

// Opposite infinities give -infinity. Rounding keeps order, so a larger part never gives a smaller score.
VTGFAST_INLINE float pair_score(float start, float end) { return larger(start + end, -kInfinity); }

struct SpanRow {
  SpanRow(const SpanSearch& search, int64_t sample)
      : frames(search.frame_count),
        shortest(search.shortest),
        longest(search.longest),
        start(search.start + sample * frames),
        end(search.end + sample * frames),
        mask(search.mask ? search.mask + sample * frames : nullptr) {}

  bool is_real(int64_t t) const { return !mask || mask[t]; }
  float start_at(int64_t t) const { return is_real(t) ? start[t] : -kInfinity; }
  float end_at(int64_t t) const { return is_real(t) ? end[t] : -kInfinity; }
  int64_t last_end(int64_t s) const { return std::min(s + longest, frames - 1); }
  Span span(int64_t s, int64_t e) const { return {s, e, pair_score(start[s], end[e])}; }

  // best[s] = the largest real end that s may pair with, in O(T). Needs shortest <= longest.
  //
  // In blocks as long as the window, every window is the tail of one block and the head of the next.
  void find_best_ends(float* best) const {
    const int64_t window = longest - shortest + 1, count = frames - shortest;
    for (int64_t first = 0; first < count; first += window) {
      const int64_t last = std::min(first + window, count);
      float tail = -kInfinity, head = -kInfinity;
      for (int64_t s = last - 1; s >= first; --s) best[s] = tail = larger(tail, end_at(s + shortest));
      for (int64_t s = first + 1; s < last && last < count; ++s) {
        if (s + longest < frames) head = larger(head, end_at(s + longest));
        best[s] = larger(best[s], head);
      }
    }
    if (shortest && frames) best[frames - 1] = -kInfinity;
  }

  int64_t frames, shortest, longest;
  const float *start, *end;
  const uint8_t* mask;
};

}  // namespace vtgfast::cpu::VTGFAST_TARGET

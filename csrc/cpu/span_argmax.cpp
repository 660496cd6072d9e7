// One vector pass finds the largest start and end in each block of frames. Those bound what a block can
// score, so as a rule only one or two blocks are then read frame by frame. At worst all are, once.
#include "cpu/scratch.h"
#include "cpu/span_row.h"
#include "cpu/table.h"
#include "cpu/threads.h"

namespace vtgfast::cpu::VTGFAST_TARGET {
namespace {

constexpr int kBlock = 64;
// What a frame costs, counted in multiply-adds.
constexpr int64_t kFrameCost = 10;

// The largest real start and end in each block.
struct Maxima {
  int64_t blocks;
  float *starts, *ends;
};

// Returns whether a real frame holds NaN.
bool find_maxima(const SpanRow& row, const Maxima& maxima) {
  Ints broken{};
  for (int64_t block = 0; block < maxima.blocks; ++block) {
    const int64_t first = block * kBlock;
    const int count = static_cast<int>(std::min<int64_t>(kBlock, row.frames - first));
    const float *start = row.start + first, *end = row.end + first;
    const uint8_t* mask = row.mask ? row.mask + first : nullptr;

    uint8_t real = mask ? 0 : count;
    for (int t = 0; mask && t < count; ++t) real += mask[t] != 0;
    if (real == 0) {
      maxima.starts[block] = maxima.ends[block] = -kInfinity;
      continue;
    }
    float masked[2][kBlock];
    if (real < kBlock) {
      for (int t = 0; t < kBlock; ++t) masked[0][t] = masked[1][t] = -kInfinity;
      for (int t = 0; t < count; ++t) {
        if (!mask || mask[t]) masked[0][t] = start[t], masked[1][t] = end[t];
      }
      start = masked[0], end = masked[1];
    }

    Vec best_start = load(start), best_end = load(end);
#pragma GCC unroll 16
    for (int t = 0; t < kBlock; t += kLanes) {
      const Vec s = load(start + t), e = load(end + t);
      broken |= (s != s) | (e != e);
      if (t) best_start = larger(best_start, s), best_end = larger(best_end, e);
    }
    maxima.starts[block] = largest_of(best_start);
    maxima.ends[block] = largest_of(best_end);
  }
  return any_of(broken);
}

// These two give the first start of the best score, or kNoSpan if no score is above -infinity.
// `work` has a float for each frame.
Span best_start_within_limit(const SpanRow& row, float* work) {
  row.find_best_ends(work);
  Span best = kNoSpan;
  for (int64_t s = 0; s < row.frames; ++s) {
    const float score = row.start_at(s) + work[s];
    if (score > best.score) best = {s, -1, score};
  }
  return best;
}

Span best_start(const SpanRow& row, const Maxima& maxima, float* work) {
  // A block's best start can pair with the best end of any later block, so `reached` is a true score.
  float* const later_ends = work;
  float later = -kInfinity, reached = -kInfinity;
  for (int64_t block = maxima.blocks - 1; block >= 0; --block) {
    later_ends[block] = later;
    reached = larger(maxima.starts[block] + later, reached);
    later = larger(later, maxima.ends[block]);
  }

  Span best = kNoSpan;
  for (int64_t block = 0; block < maxima.blocks; ++block) {
    const float bound = pair_score(maxima.starts[block], larger(maxima.ends[block], later_ends[block]));
    if (bound < reached || bound <= best.score) continue;

    const int64_t first = block * kBlock, count = std::min<int64_t>(kBlock, row.frames - first);
    float scores[kBlock], ahead = later_ends[block], top = -kInfinity;
    for (int64_t t = count - 1; t >= 0; --t) {
      const float with_own = larger(ahead, row.end_at(first + t));
      scores[t] = row.start_at(first + t) + (row.shortest ? ahead : with_own);
      top = larger(scores[t], top);
      ahead = with_own;
    }
    if (top > best.score) best = {first + (std::find(scores, scores + count, top) - scores), -1, top};
  }
  return best;
}

// A smaller end may round to the same sum, so this compares sums.
Span with_first_end(const SpanRow& row, const Maxima& maxima, Span best) {
  const float start = row.start[best.start];
  const int64_t last = row.last_end(best.start);
  for (int64_t e = best.start + row.shortest; e <= last;) {
    const int64_t block = e / kBlock, next = std::min((block + 1) * kBlock, last + 1);
    if (!(start + maxima.ends[block] >= best.score)) e = next;
    for (; e < next; ++e) {
      if (start + row.end_at(e) == best.score) return row.span(best.start, e);
    }
  }
  return kNoSpan;
}

// The winner when every pair scores -infinity.
Span first_pair(const SpanRow& row) {
  for (int64_t e = 0, previous = -1; e < row.frames; ++e) {
    if (!row.is_real(e)) continue;
    if (row.shortest == 0) return row.span(e, e);
    if (previous >= 0 && e - previous <= row.longest) return row.span(previous, e);
    previous = e;
  }
  return kNoSpan;
}

Span search_row(const SpanRow& row, const Maxima& maxima, float* work) {
  if (find_maxima(row, maxima)) return kBrokenSpan;
  if (row.longest < row.shortest) return kNoSpan;
  const bool limited = row.longest < row.frames - 1;
  const Span best = limited ? best_start_within_limit(row, work) : best_start(row, maxima, work);
  return best.start < 0 ? first_pair(row) : with_first_end(row, maxima, best);
}

}  // namespace

void span_argmax(const SpanSearch& search, const Spans& spans, int threads) {
  const int64_t blocks = divide_up(search.frame_count, kBlock);
  threads = threads_for(search.batch * search.frame_count * kFrameCost, threads);
  const auto run = [&](int64_t task) {
    const Scratch memory(2 * blocks + search.frame_count);
    const Maxima maxima{blocks, memory.data(), memory.data() + blocks};
    const Range samples = share(search.batch, threads, task);
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      write_span(spans, sample, search_row({search, sample}, maxima, memory.data() + 2 * blocks));
    }
  };
  parallel_for(threads, threads, run, Subnormals::kKeep);
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET

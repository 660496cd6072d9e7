// A heap holds runs of pairs that share a start, each under its best score. The best run's best pair is
// taken, unless an earlier pick suppresses it. Either way the run loses a stretch of ends, and what is left
// on each side goes back. This gives greedy suppression over all pairs in O(T) memory at the start, and two
// more entries for each run looked at.
#include <cstdlib>
#include <vector>

#include "cpu/span_row.h"
#include "cpu/table.h"
#include "cpu/threads.h"

namespace vtgfast::cpu::VTGFAST_TARGET {
namespace {

// What a frame or a pick costs, counted in multiply-adds.
constexpr int64_t kFrameCost = 300;

// The pairs (start, first) to (start, last).
struct Run {
  float score;
  int64_t start, first, last;

  bool operator<(const Run& other) const {
    if (score != other.score) return score < other.score;
    return start != other.start ? start > other.start : first > other.first;
  }
};

// Maxima of the real ends over ranges. Node i covers nodes 2i and 2i + 1, and the frames are the leaves.
class EndTree {
 public:
  explicit EndTree(const SpanRow& row) {
    while (leaves_ < row.frames) leaves_ *= 2;
    nodes_.assign(2 * leaves_, -kInfinity);
    for (int64_t t = 0; t < row.frames; ++t) nodes_[leaves_ + t] = row.end_at(t);
    for (int64_t i = leaves_ - 1; i > 0; --i) nodes_[i] = larger(nodes_[2 * i], nodes_[2 * i + 1]);
  }

  float largest(int64_t first, int64_t last) const {
    float found = -kInfinity;
    for (int64_t low = first + leaves_, high = last + leaves_; low <= high;
         low = (low + 1) / 2, high = (high - 1) / 2) {
      found = larger(found, larger(nodes_[low], nodes_[high]));
    }
    return found;
  }

  // The first end from `first` on that reaches `score` with `start`. There must be one.
  int64_t first_reaching(int64_t first, float start, float score) const {
    const auto reaches = [&](int64_t node) { return start + nodes_[node] >= score; };
    int64_t node = first + leaves_;
    while (!reaches(node)) {
      while (node % 2) node /= 2;
      ++node;
    }
    while (node < leaves_) node = 2 * node + !reaches(2 * node);
    return node - leaves_;
  }

 private:
  int64_t leaves_ = 1;
  std::vector<float> nodes_;
};

// In float32, as the reference has it.
bool suppresses(const Span& pick, int64_t s, int64_t e, float nms_iou) {
  const int64_t overlap = std::max<int64_t>(0, std::min(e, pick.end) - std::max(s, pick.start) + 1);
  const int64_t both = (e - s + 1) + (pick.end - pick.start + 1) - overlap;
  return static_cast<float>(overlap) / static_cast<float>(both) >= nms_iou;
}

// The suppressed end nearest `limit`, given that `inside` is suppressed. As e grows the IoU rises and then
// falls, so a pick suppresses one unbroken stretch.
int64_t furthest_suppressed(const Span& pick, int64_t s, int64_t inside, int64_t limit, float nms_iou) {
  if (suppresses(pick, s, limit, nms_iou)) return limit;
  while (std::abs(limit - inside) > 1) {
    const int64_t middle = (inside + limit) / 2;
    (suppresses(pick, s, middle, nms_iou) ? inside : limit) = middle;
  }
  return inside;
}

bool has_nan(const SpanRow& row) {
  bool found = false;
  for (int64_t t = 0; t < row.frames; ++t)
    found |= row.is_real(t) && __builtin_isunordered(row.start[t], row.end[t]);
  return found;
}

std::vector<Span> pick_spans(const SpanRow& row, int64_t k, float nms_iou) {
  std::vector<Span> picks;
  if (row.longest < row.shortest) return picks;
  const EndTree ends(row);
  std::vector<float> best_ends(row.frames);
  row.find_best_ends(best_ends.data());

  // Every run begins on a real frame, which is then its best pair if all its pairs score -infinity.
  std::vector<int64_t> next_real(row.frames + 1, row.frames);
  for (int64_t t = row.frames - 1; t >= 0; --t) next_real[t] = row.is_real(t) ? t : next_real[t + 1];
  std::vector<Run> heap;
  heap.reserve(row.frames);
  for (int64_t s = 0; s < row.frames; ++s) {
    const int64_t first = next_real[s + row.shortest], last = row.last_end(s);
    if (row.is_real(s) && first <= last)
      heap.push_back({pair_score(row.start[s], best_ends[s]), s, first, last});
  }
  std::make_heap(heap.begin(), heap.end());
  const auto put_back = [&](int64_t s, int64_t from, int64_t last) {
    const int64_t first = next_real[from];
    if (first > last) return;
    heap.push_back({pair_score(row.start[s], ends.largest(first, last)), s, first, last});
    std::push_heap(heap.begin(), heap.end());
  };

  while (!heap.empty() && static_cast<int64_t>(picks.size()) < k) {
    std::pop_heap(heap.begin(), heap.end());
    const auto [score, start, first, last] = heap.back();
    heap.pop_back();
    const int64_t s = start,
                  e = score == -kInfinity ? first : ends.first_reaching(first, row.start[s], score);

    const auto is_rival = [&](const Span& pick) { return suppresses(pick, s, e, nms_iou); };
    const auto rival = nms_iou > 1 ? picks.end() : std::find_if(picks.begin(), picks.end(), is_rival);
    if (rival == picks.end()) {
      picks.push_back(row.span(s, e));
      put_back(s, first, e - 1);
      put_back(s, e + 1, last);
    } else {
      put_back(s, first, furthest_suppressed(*rival, s, e, first, nms_iou) - 1);
      put_back(s, furthest_suppressed(*rival, s, e, last, nms_iou) + 1, last);
    }
  }
  return picks;
}

}  // namespace

void span_topk(const SpanSearch& search, int64_t k, float nms_iou, const Spans& spans, int threads) {
  const auto run = [&](int64_t sample) {
    const SpanRow row(search, sample);
    const bool broken = has_nan(row);
    const std::vector<Span> picks = broken ? std::vector<Span>() : pick_spans(row, k, nms_iou);
    for (int64_t i = 0; i < k; ++i) {
      const bool found = i < static_cast<int64_t>(picks.size());
      write_span(spans, sample * k + i, found ? picks[i] : broken ? kBrokenSpan : kNoSpan);
    }
  };
  threads = threads_for(search.batch * (search.frame_count + k) * kFrameCost, threads);
  parallel_for(threads, search.batch, run, Subnormals::kKeep);
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET

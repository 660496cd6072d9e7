// One vector pass over the waiting windows both rescores them and finds the next best.
#include <algorithm>
#include <vector>

#include "cpu/simd.h"
#include "cpu/table.h"
#include "cpu/threads.h"
#include "cpu/vector_math.h"

namespace vtgfast::cpu::VTGFAST_TARGET {
namespace {

using Method = Suppression::Method;

// Integers in the order in which PyTorch sorts the scores: -0 equals 0, and NaN is above everything.
VTGFAST_INLINE Ints rank_of(Vec scores) {
  const Ints size = reinterpret_cast<Ints>(magnitude(scores));
  return scores != scores ? Ints{} + kLargestInt : scores < 0 ? -size : size;
}

// One sample's real windows. Those still waiting come first, in no order.
class Windows {
 public:
  Windows(const Suppression& op, int64_t sample)
      : op_(op),
        floats_(3 * stride()),
        numbers_(stride()),
        starts_(floats_.data()),
        ends_(starts_ + stride()),
        scores_(ends_ + stride()) {
    for (int32_t number = 0; number < op.count; ++number) {
      const int64_t at = sample * op.count + number;
      if (op.mask && !op.mask[at]) continue;
      starts_[count_] = op.windows[2 * at], ends_[count_] = op.windows[2 * at + 1];
      scores_[count_] = op.scores[at], numbers_[count_++] = number;
    }
  }

  void suppress() {
    // With no score below 0, a hard round can change nothing once the best is 0.
    const bool ends_at_zero =
        op_.method == Method::kHard && std::none_of(scores_, scores_ + count_, [](float x) { return x < 0; });
    int32_t best = rescore(count_, [](int32_t, Vec scores) { return scores; });
    for (int32_t waiting = count_ - 1; waiting > 0; --waiting) {
      if (ends_at_zero && scores_[best] == 0) return;
      for (float* column : {starts_, ends_, scores_}) std::swap(column[best], column[waiting]);
      std::swap(numbers_[best], numbers_[waiting]);
      const Vec start = broadcast(starts_[waiting]), end = broadcast(ends_[waiting]);
      best = rescore(
          waiting, [&, method = op_.method, iou = op_.iou, sigma = op_.sigma](int32_t at, Vec scores) {
            const Vec starts = load(starts_ + at), ends = load(ends_ + at);
            const Vec overlap = larger(Vec{}, smaller(ends, end) - larger(starts, start));
            const Vec covered = (ends - starts) + (end - start) - overlap;
            const Vec ratio = covered > 0 ? overlap / covered : Vec{};
            if (method == Method::kGaussian) return scores * exp(-(ratio * ratio) / sigma);
            return method == Method::kLinear ? scores * (1.0f - ratio) : ratio >= iou ? Vec{} : scores;
          });
    }
  }

  void write_ranking(int64_t* order, float* scores) const {
    // Each key holds minus the rank above the window's number.
    std::vector<float> by_number(op_.count);
    for (int32_t at = 0; at < count_; ++at) {
      order[at] = -int64_t{rank_of(broadcast(scores_[at]))[0]} * (int64_t{1} << 32) + numbers_[at];
      by_number[numbers_[at]] = scores_[at];
    }
    std::sort(order, order + count_);
    for (int64_t at = 0; at < op_.count; ++at) {
      order[at] = at < count_ ? order[at] & kLargestInt : -1;
      scores[at] = at < count_ ? by_number[order[at]] : 0;
    }
  }

 private:
  int64_t stride() const { return round_up(op_.count, kLanes); }

  // Replaces the first `waiting` scores with `rescored(place, scores)`, and returns the place of the best.
  template <typename Rescored>
  VTGFAST_INLINE int32_t rescore(int32_t waiting, const Rescored& rescored) {
    const Ints none = Ints{} + kLargestInt;
    Ints best_rank = -none, best_number = none, best_place{};
    for (int32_t at = 0; at < waiting; at += kLanes) {
      const Ints place = at + lane_numbers(), is_waiting = place < waiting, number = load(&numbers_[at]);
      const Vec before = load(scores_ + at), after = rescored(at, before);
      store(scores_ + at, is_waiting ? after : before);
      const Ints rank = rank_of(after);
      const Ints wins = is_waiting & ((rank > best_rank) | ((rank == best_rank) & (number < best_number)));
      best_rank = wins ? rank : best_rank;
      best_number = wins ? number : best_number;
      best_place = wins ? place : best_place;
    }
    best_number = -best_rank == least_of(-best_rank) ? best_number : none;
    return least_of(best_number == least_of(best_number) ? best_place : none);
  }

  const Suppression& op_;
  std::vector<float> floats_;
  std::vector<int32_t> numbers_;
  float *starts_, *ends_, *scores_;
  int32_t count_ = 0;
};

}  // namespace

void temporal_nms(const Suppression& op, int64_t* order, float* scores, int threads) {
  const auto rank_sample = [&](int64_t sample) {
    Windows windows(op, sample);
    windows.suppress();
    windows.write_ranking(order + sample * op.count, scores + sample * op.count);
  };
  constexpr int64_t kMultiplyAddsPerPair = 16;
  const int64_t pairs = op.batch * op.count * std::min<int64_t>(op.count, 1024);
  parallel_for(threads_for(pairs * kMultiplyAddsPerPair, threads), op.batch, rank_sample, Subnormals::kKeep);
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET

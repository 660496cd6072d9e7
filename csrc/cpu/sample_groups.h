// For an op of many small steps: each thread takes some samples through all of them, in its own cache.
#pragma once

#include <vector>

#include "cpu/row_math.h"
#include "cpu/scratch.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

class SampleGroups {
 public:
  // Every group packs each weight, which only enough rows repay. With fewer, threads share each step instead.
  SampleGroups(const uint8_t* mask, int64_t batch, int64_t length, int64_t width, int threads)
      : threads_(threads), starts_{0} {
    std::vector<int64_t> ends(batch);
    int64_t rows = 0;
    for (int64_t sample = 0; sample < batch; ++sample) {
      const uint8_t* own = mask ? mask + sample * length : nullptr;
      ends[sample] = rows += own ? length - std::count(own, own + length, 0) : length;
    }
    const int64_t groups = batch >= 2 * threads && rows >= threads * width ? threads : 1;
    for (int64_t group = 1; group < groups; ++group) {
      starts_.push_back(std::upper_bound(ends.begin(), ends.end(), rows * group / groups) - ends.begin());
    }
    starts_.push_back(batch);
  }

  // Calls `body(samples, threads)` on each group, which may be empty.
  template <typename Body>
  void run(const Body& body) const {
    each([&](int64_t, Range samples, int threads) { body(samples, threads); });
  }

  // Calls `body(samples, threads, own)`, which writes `sizes[i]` floats to `own[i]`. `totals` get their sums.
  template <typename Body>
  void sum(float* const* totals, const std::vector<int64_t>& sizes, const Body& body) const {
    std::vector<int64_t> offsets{0};
    for (const int64_t size : sizes) offsets.push_back(offsets.back() + round_up(size, kLineFloats));
    const Scratch memory((count() - 1) * offsets.back());
    const auto place = [&](int64_t group, size_t i) {
      return group ? memory.data() + (group - 1) * offsets.back() + offsets[i] : totals[i];
    };
    each([&](int64_t group, Range samples, int threads) {
      std::vector<float*> own;
      for (size_t i = 0; i < sizes.size(); ++i) own.push_back(place(group, i));
      body(samples, threads, own.data());
    });
    parallel_for(count(), sizes.size(), [&](int64_t i) {
      for (int64_t group = 1; group < count(); ++group) add_row(place(group, i), sizes[i], totals[i]);
    });
  }

 private:
  int count() const { return static_cast<int>(starts_.size()) - 1; }

  template <typename Body>
  void each(const Body& body) const {
    if (count() == 1) return body(0, Range{0, starts_[1]}, threads_);
    parallel_for(threads_, count(),
                 [&](int64_t group) { body(group, Range{starts_[group], starts_[group + 1]}, 1); });
  }

  int threads_;
  std::vector<int64_t> starts_;
};

}  // namespace vtgfast::cpu::VTGFAST_TARGET

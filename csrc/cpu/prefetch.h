// Fetching from memory while arithmetic hides the wait.
#pragma once

#include <algorithm>

#include "cpu/rows.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

// Into L2.
template <typename Float>
VTGFAST_INLINE void prefetch_row(const Float* row, int64_t count) {
  for (int64_t at = 0; at < count; at += 64 / sizeof(Float)) __builtin_prefetch(row + at, 0, 2);
}

// Rows that will be needed after some `turns` of other work. A core has few fetches in flight, so all at once
// would stall it as long as the loads themselves do.
class UpcomingRows {
 public:
  UpcomingRows() = default;

  template <typename Float>
  UpcomingRows(RowsOf<Float> rows, int64_t count, int64_t width, int64_t turns)
      : rows_{reinterpret_cast<const char*>(rows.data), rows.stride * int64_t{sizeof(Float)}, rows.index},
        count_(rows.data && width > 0 ? count : 0),
        bytes_(width * sizeof(Float)),
        lines_per_turn_(divide_up(count_ * divide_up(bytes_, kLine), std::max<int64_t>(1, turns))) {}

  VTGFAST_INLINE void take_turn() {
    for (int64_t left = lines_per_turn_ * kLine; left > 0 && row_ < count_;) {
      const int64_t bytes = std::min(left, round_up(bytes_ - at_, kLine));
      prefetch_row(rows_[row_] + at_, bytes);
      left -= bytes, at_ += bytes;
      if (at_ >= bytes_) ++row_, at_ = 0;
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  RowsOf<const char> rows_{};
  int64_t count_ = 0, bytes_ = 0, lines_per_turn_ = 0, row_ = 0, at_ = 0;
};

}  // namespace vtgfast::cpu::VTGFAST_TARGET

// The real positions of a masked batch, as a list.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/gemm.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

class RealRows {
 public:
  // `mask` is [batch, length], or null if everything is real.
  RealRows(const uint8_t* mask, int64_t batch, int64_t length) : mask_(mask), length_(length), starts_{0} {
    index_.reserve(batch * length);
    for (int64_t sample = 0; sample < batch; ++sample) {
      for (int64_t row = sample * length; row < (sample + 1) * length; ++row) {
        if (!mask || mask[row]) index_.push_back(row);
      }
      starts_.push_back(count());
    }
  }

  int64_t count() const { return static_cast<int64_t>(index_.size()); }

  // Where one sample's positions stand in the list.
  Range of(int64_t sample) const { return {starts_[sample], starts_[sample + 1]}; }

  // The real rows of a [batch, length, width] array.
  template <typename Float>
  RowsOf<Float> pick(Float* data, int64_t width) const {
    return {data, width, index_.data()};
  }

  template <typename Float>
  void zero_padding(int64_t sample, Float* data, int64_t width) const {
    for (int64_t row = sample * length_; mask_ && row < (sample + 1) * length_; ++row) {
      if (!mask_[row]) zero_row(data + row * width, width);
    }
  }

 private:
  const uint8_t* mask_;
  int64_t length_;
  std::vector<int64_t> starts_, index_;
};

}  // namespace vtgfast::cpu::VTGFAST_TARGET

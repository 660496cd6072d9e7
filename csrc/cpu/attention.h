// One head of one sample's attention. Each lane is a query, so a softmax never has to sum across lanes, and
// the weights of only one vector of queries exist at a time.
#pragma once

#include <cmath>

#include "cpu/gemm.h"
#include "cpu/scratch.h"
#include "cpu/vector_math.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

class AttentionHead {
 public:
  // With no keys, every result is 0.
  AttentionHead(ConstRows keys, ConstRows values, int64_t key_count, int64_t width)
      : count_(key_count),
        width_(width),
        stride_(round_up(width, kLanes)),
        scale_(1 / std::sqrt(static_cast<float>(width))),
        memory_(count_ * (4 * stride_ + 2 * kLanes) + kLanes * stride_),
        keys_{memory_.data(), stride_},
        values_(keys_.from(count_)),
        weights_{values_[3 * count_], kLanes},
        columns_(weights_.from(2 * count_)) {
    copy(keys, count_, keys_);
    copy(values, count_, values_);
  }

  void forward(ConstRows queries, int64_t query_count, Rows mixed) const {
    for_each_vector(query_count, [&](int64_t first, int lanes) {
      weigh(queries.from(first), lanes);
      mix(values_, weights_, lanes, mixed.from(first));
    });
  }

  void backward(ConstRows queries, int64_t query_count, ConstRows upstream, Rows grad_queries, Rows grad_keys,
                Rows grad_values) const {
    const Rows key_sums = values_.from(count_), value_sums = key_sums.from(count_);
    const Rows slopes = weights_.from(count_);
    std::fill_n(key_sums.data, 2 * count_ * stride_, 0.0f);
    for_each_vector(query_count, [&](int64_t first, int lanes) {
      weigh(queries.from(first), lanes);
      compare(values_, upstream.from(first), lanes, slopes);
      Vec mean{};
      for (int64_t key = 0; key < count_; ++key) mean += load(weights_[key]) * load(slopes[key]);
      for (int64_t key = 0; key < count_; ++key) {
        store(slopes[key], load(weights_[key]) * (load(slopes[key]) - mean) * scale_);
      }
      mix(keys_, slopes, lanes, grad_queries.from(first));
      spread(slopes, queries.from(first), lanes, key_sums);
      spread(weights_, upstream.from(first), lanes, value_sums);
    });
    copy(key_sums, count_, grad_keys);
    copy(value_sums, count_, grad_values);
  }

 private:
  // Calls `finish(row, sum)` with the sum over k of a[row * row_step + k * step] times the vector b[k].
  template <int kRows = 8, typename Finish>
  static VTGFAST_INLINE void product(const float* a, int64_t row_step, int64_t step, Range rows, Rows b,
                                     int64_t depth, const Finish& finish) {
    for (; rows.size() >= kRows; rows.begin += kRows) {
      Vec sums[kRows] = {};
      for (int64_t k = 0; k < depth; ++k) {
        const Vec right = load(b.data + k * b.stride);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) sums[r] += a[(rows.begin + r) * row_step + k * step] * right;
      }
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) finish(rows.begin + r, sums[r]);
    }
    if constexpr (kRows > 1) product<kRows / 2>(a, row_step, step, rows, b, depth, finish);
  }

  void copy(ConstRows source, int64_t rows, Rows target) const {
    for (int64_t row = 0; row < rows; ++row) std::copy_n(source[row], width_, target[row]);
  }

  // out[key][lane] = table[key] . rows[lane]
  void compare(Rows table, ConstRows rows, int lanes, Rows out) const {
    if (lanes < kLanes) std::fill_n(columns_.data, width_ * kLanes, 0.0f);
    for (int lane = 0; lane < lanes; ++lane) {
      const float* row = rows[lane];
      for (int64_t c = 0; c < width_; ++c) columns_.data[c * kLanes + lane] = row[c];
    }
    product(table.data, stride_, 1, {0, count_}, columns_, width_,
            [=](int64_t key, Vec sum) { store(out.data + key * kLanes, sum); });
  }

  // out[lane] = the sum over keys of factors[key][lane] * table[key]
  void mix(Rows table, Rows factors, int lanes, Rows out) const {
    product(table.data, 1, stride_, {0, width_}, factors, count_,
            [this](int64_t c, Vec sum) { store(columns_.data + c * kLanes, sum); });
    for (int lane = 0; lane < lanes; ++lane) {
      float* row = out[lane];
      for (int64_t c = 0; c < width_; ++c) row[c] = columns_.data[c * kLanes + lane];
    }
  }

  // sums[key] += the sum over lanes of factors[key][lane] * rows[lane]
  void spread(Rows factors, ConstRows rows, int lanes, Rows sums) const {
    for_each_vector(width_, [&](int64_t c, int channels) {
      for (int lane = 0; lane < lanes; ++lane) store(columns_[lane], load(rows[lane] + c, channels));
      product(factors.data, kLanes, 1, {0, count_}, columns_, lanes,
              [=](int64_t key, Vec sum) { add_to(sums.data + key * sums.stride + c, sum); });
    });
  }

  void weigh(ConstRows queries, int lanes) const {
    compare(keys_, queries, lanes, weights_);
    Vec most = broadcast(-kInfinity), total{};
    for (int64_t key = 0; key < count_; ++key) most = larger(most, load(weights_[key]));
    for (int64_t key = 0; key < count_; ++key) {
      const Vec weight = exp((load(weights_[key]) - most) * scale_);
      store(weights_[key], weight);
      total += weight;
    }
    const Vec inverse = 1 / total;
    for (int64_t key = 0; key < count_; ++key) store(weights_[key], load(weights_[key]) * inverse);
  }

  int64_t count_, width_, stride_;
  float scale_;
  Scratch memory_;
  Rows keys_, values_;  // dense copies, followed by room for their gradients
  Rows weights_;        // [keys, kLanes], followed by room for the logits' gradient
  Rows columns_;        // [width, kLanes]: a vector of rows, transposed
};

}  // namespace vtgfast::cpu::VTGFAST_TARGET

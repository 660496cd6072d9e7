// Views of a matrix by its rows.
#pragma once

#include <type_traits>

#include "cpu/elements.h"
#include "cpu/threads.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

// A stride of an odd number of cache lines, or a tile's rows would compete for the same places in the cache.
template <typename Float = float>
constexpr int64_t odd_stride(int64_t width) {
  constexpr int64_t kLine = kLineFloats * sizeof(float) / sizeof(Float);
  return round_up(width, kLine) | kLine;
}

// Rows, evenly spaced or picked by an index. Picking is how padding is skipped with no copy.
template <typename Float>
struct RowsOf {
  Float* data;
  int64_t stride;
  const int64_t* index = nullptr;

  Float* operator[](int64_t row) const { return data + (index ? index[row] : row) * stride; }

  RowsOf from(int64_t row, int64_t column = 0) const {
    return index ? RowsOf{data + column, stride, index + row} : RowsOf{data + row * stride + column, stride};
  }

  template <typename Const, typename = std::enable_if_t<std::is_same_v<Const, const Float>>>
  operator RowsOf<Const>() const {
    return {data, stride, index};
  }
};
using Rows = RowsOf<float>;
using ConstRows = RowsOf<const float>;
using ElementRows = RowsOf<Element>;
using ConstElementRows = RowsOf<const Element>;

#ifdef VTGFAST_BFLOAT16
// Rows of floats or of elements. A product takes either, so that neither needs a copy.
template <typename Float, typename Half>
class EitherRows {
 public:
  EitherRows(Float* data, int64_t stride, const int64_t* index = nullptr) : floats_{data, stride, index} {}
  EitherRows(Half* data, int64_t stride, const int64_t* index = nullptr) : halves_{data, stride, index} {}
  template <typename Any>
  EitherRows(RowsOf<Any> rows) : EitherRows(rows.data, rows.stride, rows.index) {}

  EitherRows from(int64_t row, int64_t column = 0) const {
    return is_rounded() ? EitherRows(halves_.from(row, column)) : EitherRows(floats_.from(row, column));
  }

  bool is_rounded() const { return halves_.data; }

  template <typename Body>
  VTGFAST_INLINE void visit(const Body& body) const {
    is_rounded() ? body(halves_) : body(floats_);
  }

 private:
  RowsOf<Float> floats_{};
  RowsOf<Half> halves_{};
};
using SourceRows = EitherRows<const float, const BFloat16>;
using TargetRows = EitherRows<float, BFloat16>;
inline bool is_rounded(const TargetRows& rows) { return rows.is_rounded(); }
#else
using SourceRows = ConstRows;
using TargetRows = Rows;
inline bool is_rounded(const TargetRows&) { return false; }
#endif

}  // namespace vtgfast::cpu::VTGFAST_TARGET

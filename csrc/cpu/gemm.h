// Matrix products. `gemm` is a whole, threaded product. An op that fuses more packs its right operand into
// `Panels` and calls `multiply` with an epilogue, inside its own tasks.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cpu/simd.h"
#include "cpu/threads.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

// A tile's sums, one row of a panel and a broadcast fill the registers: 12 + 2 + 1 of 16, or 24 + 4 + 1
// of 32.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int kPanelWidth = kTileVectors * kLanes;
// What packing a matrix costs, in rows multiplied by it.
constexpr int64_t kPackingInRows = 3 * kLanes;

// A stride of an odd number of cache lines, or a tile's rows would compete for the same places in the cache.
constexpr int64_t odd_stride(int64_t width) { return round_up(width, kLineFloats) | kLineFloats; }

// Rows of floats, evenly spaced or picked by an index. Picking is how padding is skipped with no copy.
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

struct Operand {
  ConstRows rows;
  bool is_transposed;

  // The part that starts at this row and column of the matrix as it is multiplied.
  Operand from(int64_t row, int64_t column) const {
    return {is_transposed ? rows.from(column, row) : rows.from(row, column), is_transposed};
  }
};
inline Operand plain(ConstRows rows) { return {rows, false}; }
inline Operand transposed(ConstRows rows) { return {rows, true}; }

// A [depth, columns] matrix as strips of [depth, kPanelWidth], the last filled up with zeros.
struct Panels {
  float* data;
  int64_t depth, columns;

  static int64_t floats(int64_t depth, int64_t columns) { return depth * round_up(columns, kPanelWidth); }
  int64_t count() const { return divide_up(columns, kPanelWidth); }
  float* operator[](int64_t panel) const { return data + panel * depth * kPanelWidth; }

  // The columns in `range`, which starts at a panel's edge.
  Panels slice(Range range) const { return {data + range.begin * depth, depth, range.size()}; }
  void pack(Operand source) const;
};

struct Tile {
  Vec sums[kTileRows][kTileVectors];
};

// The first `rows` rows of `a`, at most kTileRows, times one panel.
void multiply_tile(ConstRows a, int rows, const float* panel, int64_t depth, Tile& tile);

// Calls `epilogue(row, column, sums, lanes)` on each vector of a tile that starts at `row` and `column`.
template <typename Epilogue>
VTGFAST_INLINE void finish_tile(const Tile& tile, int64_t row, int rows, int64_t column, int64_t columns,
                                const Epilogue& epilogue) {
  if (column + kPanelWidth <= columns) {
#pragma GCC unroll 6
    for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) epilogue(row + r, column + v * kLanes, tile.sums[r][v], kLanes);
    }
    return;
  }
  for (int r = 0; r < rows; ++r) {
    for (int64_t v = 0, at = column; at < columns; ++v, at += kLanes) {
      epilogue(row + r, at, tile.sums[r][v], static_cast<int>(std::min<int64_t>(kLanes, columns - at)));
    }
  }
}

// Calls `epilogue(row, column, sums, lanes)` once on each vector of a b. Each panel is read once, so this
// suits a few rows that stay in cache. Going `backwards` every other time finds the last panels still there.
template <typename Epilogue>
VTGFAST_INLINE void multiply(ConstRows a, int64_t rows, const Panels& b, const Epilogue& epilogue,
                             bool backwards = false) {
  const int64_t panels = b.count();
  Tile tile;
  for (int64_t step = 0; step < panels; ++step) {
    const int64_t panel = backwards ? panels - 1 - step : step;
    for (int64_t row = 0; row < rows; row += kTileRows) {
      const int height = static_cast<int>(std::min<int64_t>(kTileRows, rows - row));
      multiply_tile(a.from(row), height, b[panel], b.depth, tile);
      finish_tile(tile, row, height, panel * kPanelWidth, b.columns, epilogue);
    }
  }
}

// Rows cut into tasks that stay in cache while a packed matrix goes by, the same number for every thread.
// There is always at least one, and any may be empty.
struct Chunks {
  static constexpr int64_t kMostRows = 16 * kTileRows;
  int64_t rows;
  int threads;
  int64_t count;

  Chunks(int64_t row_count, int64_t multiply_adds_per_row, int most_threads)
      : rows(row_count),
        threads(threads_for(rows * multiply_adds_per_row, most_threads)),
        count(round_up(std::max<int64_t>(1, divide_up(rows, kMostRows)), threads)) {}

  Range operator[](int64_t task) const { return share(rows, count, task, kTileRows); }
};

struct Extent {
  int64_t rows, columns, depth;
};

struct Destination {
  Rows rows;
  bool accumulate;
  const float* bias;  // one a column, or null
};
inline Destination write_into(Rows rows, const float* bias = nullptr) { return {rows, false, bias}; }
inline Destination add_into(Rows rows) { return {rows, true, nullptr}; }

// A few rows times a packed matrix of some depth, on this thread.
void multiply_into(ConstRows a, int64_t rows, const Panels& b, const Destination& out);

// a [rows, depth] times b [depth, columns]. Any extent may be 0. Equal rows of a plain a give equal bits.
void gemm(Extent extent, Operand a, Operand b, Destination out, int threads);

// sums[column] += the sum of that column over `rows` rows.
void add_column_sums(ConstRows source, int64_t rows, int64_t columns, float* sums);
// The same from 0. Does nothing if `sums` is null.
void write_column_sums(ConstRows source, int64_t rows, int64_t columns, float* sums);

}  // namespace vtgfast::cpu::VTGFAST_TARGET

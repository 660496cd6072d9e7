// The parts of a matrix product that depend on its element type: packing, and the arithmetic on one tile.
// tiles_float32.cpp and tiles_bfloat16.cpp each define them.
#pragma once

#include <algorithm>

#include "cpu/prefetch.h"
#include "cpu/rows.h"
#include "cpu/scratch.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

#ifdef VTGFAST_AMX
// Four of the eight tile registers hold sums.
constexpr int kTileRows = 32, kTileVectors = 2, kDepthStep = 32;
#else
// A tile's sums, one row of a panel and a broadcast fill the registers: 12 + 2 + 1 of 16, or 24 + 4 + 1
// of 32.
constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2, kDepthStep = kIsFloat32 ? 1 : 2;
#endif
constexpr int kPanelWidth = kTileVectors * kLanes;
// What packing a matrix costs, in rows multiplied by it.
constexpr int64_t kPackingInRows = 3 * kLanes;

// In floats. bfloat16 is packed in pairs along the depth, each in the place of one float.
constexpr int64_t packed_depth(int64_t depth) {
  return round_up(depth, kDepthStep) / (sizeof(float) / sizeof(Element));
}

struct Operand {
  SourceRows rows;
  bool is_transposed;

  // The part that starts at this row and column of the matrix as it is multiplied.
  Operand from(int64_t row, int64_t column) const {
    return {is_transposed ? rows.from(column, row) : rows.from(row, column), is_transposed};
  }
};
inline Operand plain(SourceRows rows) { return {rows, false}; }
inline Operand transposed(SourceRows rows) { return {rows, true}; }

struct Destination {
  TargetRows rows;
  bool accumulate;
  const float* bias;  // one a column, or null

  Destination from(int64_t row, int64_t column) const {
    return {rows.from(row, column), accumulate, bias ? bias + column : nullptr};
  }
};
inline Destination write_into(TargetRows rows, const float* bias = nullptr) { return {rows, false, bias}; }
inline Destination add_into(TargetRows rows) { return {rows, true, nullptr}; }

// A [depth, columns] matrix as strips of [depth, kPanelWidth], the last filled up with zeros.
struct Panels {
  float* data;
  int64_t depth, columns;

  static int64_t floats(int64_t depth, int64_t columns) {
    return packed_depth(depth) * round_up(columns, kPanelWidth);
  }
  int64_t count() const { return divide_up(columns, kPanelWidth); }
  float* operator[](int64_t panel) const { return data + floats(depth, panel * kPanelWidth); }

  // The columns in `range`, which starts at a panel's edge.
  Panels slice(Range range) const { return {data + floats(depth, range.begin), depth, range.size()}; }
  void pack(Operand source) const;
};

struct Tile {
  Vec sums[kTileRows][kTileVectors];
};

// Memory to fetch during a tile: `step` floats for each step along the depth.
struct Lookahead {
  uintptr_t address = 0;
  int64_t step = 0;
};

// A few rows of a left operand, ready to meet panels of this depth: in place as float32, packed as bfloat16.
class LeftRows {
 public:
#ifdef VTGFAST_BFLOAT16
  LeftRows(Operand a, int64_t rows, int64_t depth);
  ~LeftRows();
#else
  LeftRows(Operand a, int64_t, int64_t depth) : rows_(a.rows), depth_(depth) {}
#endif

  // `height` rows from `row` on, at most kTileRows, times one panel.
  void multiply(int64_t row, int height, const float* panel, Tile& tile, Lookahead ahead = {}) const;

 private:
#ifdef VTGFAST_BFLOAT16
  Scratch memory_;
#endif
  ConstRows rows_;
  int64_t depth_;
};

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

// Any number of rows times panels that stay in L2, on this thread.
void multiply_block(Operand a, int64_t rows, const Panels& b, const Destination& out);

}  // namespace vtgfast::cpu::VTGFAST_TARGET

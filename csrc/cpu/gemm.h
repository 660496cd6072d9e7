// Matrix products. `gemm` is a whole, threaded product. An op that fuses more packs its right operand into
// `Panels` and calls `multiply` with an epilogue, inside its own tasks.
//
// Where elements are bfloat16, an operand of floats is rounded to that. Sums are always float32.
#pragma once

#include <algorithm>
#include <optional>

#include "cpu/tiles.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

// Calls `visit(tile, row, height, column)` on each tile of a b. Each panel is read once, and the memory after
// it fetched meanwhile, so this suits a few rows that stay in cache. Going `backwards` every other time finds
// the last panels still there.
template <typename Visit>
VTGFAST_INLINE void for_each_tile(const LeftRows& a, int64_t rows, const Panels& b, const Visit& visit,
                                  bool backwards = false) {
  const int64_t panels = b.count(), tiles = divide_up(rows, kTileRows);
  if (tiles == 0) return;
  // A low tile waits for its panel, so the heights are even. AMX's come in halves.
  const int64_t tallest = kTileRows == 6 ? divide_up(rows, tiles) : kTileRows;
  const int64_t tall_tiles = kTileRows == 6 ? rows - tiles * (tallest - 1) : tiles;
  const int64_t step = tiles * kLineFloats < kPanelWidth ? 0 : divide_up(kPanelWidth, tiles);
  const int64_t panel_bytes = Panels::floats(b.depth, kPanelWidth) * sizeof(float);
  Tile tile;
  for (int64_t turn = 0; turn < panels; ++turn) {
    const int64_t panel = backwards ? panels - 1 - turn : turn;
    Lookahead ahead{reinterpret_cast<uintptr_t>(b[panel]) + (backwards ? -panel_bytes : panel_bytes), step};
    for (int64_t number = 0, row = 0; number < tiles;
         ++number, ahead.address += step * b.depth * sizeof(float)) {
      const int height = static_cast<int>(std::min(tallest - (number >= tall_tiles), rows - row));
      a.multiply(row, height, b[panel], tile, ahead);
      visit(tile, row, height, panel * kPanelWidth);
      row += height;
    }
  }
}

// The same, with `epilogue(row, column, sums, lanes)` called once on each vector.
template <typename Epilogue>
VTGFAST_INLINE void multiply(const LeftRows& a, int64_t rows, const Panels& b, const Epilogue& epilogue,
                             bool backwards = false) {
  const auto finish =
      [&](const Tile& tile, int64_t row, int height, int64_t column)
          __attribute__((always_inline)) { finish_tile(tile, row, height, column, b.columns, epilogue); };
  for_each_tile(a, rows, b, finish, backwards);
}

// Rows cut into tasks that stay in cache while a packed matrix goes by, the same number for every thread.
// There is always at least one, and any may be empty.
struct Chunks {
  static constexpr int64_t kMostRows = 96;
  static constexpr int64_t kUnit = std::min(kTileRows, 16);
  int64_t rows;
  int threads;
  int64_t count;

  Chunks(int64_t row_count, int64_t multiply_adds_per_row, int most_threads)
      : rows(row_count),
        threads(threads_for(rows * multiply_adds_per_row, most_threads)),
        count(round_up(std::max<int64_t>(1, divide_up(rows, kMostRows)), threads)) {}

  Range operator[](int64_t task) const { return share(rows, count, task, kUnit); }
};

struct Extent {
  int64_t rows, columns, depth;
};

// A few rows times a packed matrix of some depth, on this thread.
void multiply_into(SourceRows a, int64_t rows, const Panels& b, const Destination& out);

// a [rows, depth] times b [depth, columns]. Any extent may be 0. Equal rows of a plain a give equal bits.
void gemm(Extent extent, Operand a, Operand b, Destination out, int threads);

// A right operand that is packed once for many products, in blocks of its depth that each fit the cache.
class PackedMatrix {
 public:
  // Every block but the last is `block_depth` deep; by default, as deep as `gemm` takes them.
  PackedMatrix(Operand source, int64_t depth, int64_t columns, int threads, int64_t block_depth = 0);

  Panels block_at(int64_t first) const {
    return {packed_.data() + first / block_depth_ * Panels::floats(block_depth_, columns_),
            std::min(block_depth_, depth_ - first), columns_};
  }

  // `rows` rows times the whole matrix. Each block adds to `out`, which rounds again if it is bfloat16.
  void multiply(SourceRows a, int64_t rows, const Destination& out, int threads = 1) const;

 private:
  int64_t depth_, columns_, block_depth_;
  Scratch packed_;
};

// A layer's weight as a right operand. Unless it is `reused`, each product packs what it needs.
class Weight {
 public:
  Weight(Operand source, int64_t depth, int64_t columns, bool reused, int threads)
      : depth_(depth), columns_(columns), source_(source) {
    if (reused) packed_.emplace(source_, depth, columns, threads);
  }

  void apply(SourceRows x, int64_t rows, const Destination& out, int threads) const {
    if (packed_) return packed_->multiply(x, rows, out, threads);
    gemm({rows, columns_, depth_}, plain(x), source_, out, threads);
  }

 private:
  int64_t depth_, columns_;
  Operand source_;
  std::optional<PackedMatrix> packed_;
};

// sums[column] += the sum of that column over `rows` rows.
template <typename Float>
void add_column_sums(RowsOf<Float> source, int64_t rows, int64_t columns, float* sums) {
  constexpr int64_t kRun = 8;
  for (int64_t first = 0; first < rows; first += kRun) {
    const int64_t last = std::min(first + kRun, rows);
    for_each_vector(columns, [&](int64_t column, int lanes) {
      Vec total{};
      for (int64_t row = first; row < last; ++row) total += load(source[row] + column, lanes);
      add_to(sums + column, total, lanes);
    });
  }
}

// The same from 0. Does nothing if `sums` is null.
void write_column_sums(ConstRows source, int64_t rows, int64_t columns, float* sums);

}  // namespace vtgfast::cpu::VTGFAST_TARGET

// Matrix products. `gemm` is a whole, threaded product. An op that fuses more packs its right operand into
// `Panels` and calls `multiply` with an epilogue, inside its own tasks.
//
// Where elements are bfloat16, an operand of floats is rounded to that. Sums are always float32.
#pragma once

#include <algorithm>
#include <optional>

#include "cpu/tiles.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

// Calls `epilogue(row, column, sums, lanes)` once on each vector of a b. Each panel is read once, so this
// suits a few rows that stay in cache. Going `backwards` every other time finds the last panels still there.
template <typename Epilogue>
VTGFAST_INLINE void multiply(const LeftRows& a, int64_t rows, const Panels& b, const Epilogue& epilogue,
                             bool backwards = false) {
  const int64_t panels = b.count();
  Tile tile;
  for (int64_t step = 0; step < panels; ++step) {
    const int64_t panel = backwards ? panels - 1 - step : step;
    for (int64_t row = 0; row < rows; row += kTileRows) {
      const int height = static_cast<int>(std::min<int64_t>(kTileRows, rows - row));
      a.multiply(row, height, b[panel], tile);
      finish_tile(tile, row, height, panel * kPanelWidth, b.columns, epilogue);
    }
  }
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

#include "cpu/gemm.h"

#include <array>
#include <cstring>

#include "cpu/scratch.h"

namespace vtgfast::cpu::VTGFAST_TARGET {
namespace {

// A task's packed block of b stays in L2 while all of a streams past it: half of the 512 KiB that AVX2
// machines have at least, or of the 1 MiB that come with AVX-512.
constexpr int64_t kBlockFloats = kLanes == 16 ? 128 * 1024 : 64 * 1024;
constexpr int64_t kBlockDepth = 256;
// A transposed a is packed this many tiles at a time, which is three whole cache lines of each row.
constexpr int kStripTiles = 8;
constexpr int kStripRows = kStripTiles * kTileRows;
// Tiles of this many rows or more sum along the depth in the same order.
constexpr int kFewestUnsplitRows = 8 / kTileVectors;

struct SeparateRows {
  const float* rows[kTileRows];
  VTGFAST_INLINE float operator()(int row, int64_t k) const { return rows[row][k]; }
  const float* row_to_fetch(int64_t turn) const { return rows[std::min<int64_t>(turn, kTileRows - 1)]; }
};

struct InterleavedRows {
  const float* data;  // [depth, kTileRows]
  VTGFAST_INLINE float operator()(int row, int64_t k) const { return data[k * kTileRows + row]; }
  std::nullptr_t row_to_fetch(int64_t) const { return nullptr; }  // packing has just brought them in
};

// `upcoming`, unless it is nullptr, is a row of `depth` floats to fetch from memory meanwhile.
template <int kRows, typename Left, typename Upcoming = std::nullptr_t>
VTGFAST_INLINE void sum_tile(const Left& a, const float* panel, int64_t depth, Tile& tile,
                             Upcoming upcoming = nullptr) {
  // A short tile has too few sums to hide the latency of a multiply-add, so it splits each along the depth.
  constexpr int kSums = kRows * kTileVectors;
  constexpr int kSplits = kSums <= 2 ? 4 : kSums <= 6 ? 2 : 1;
  constexpr int kUnroll = 4;
  Vec sums[kSplits][kRows][kTileVectors] = {};

  const auto step = [&](int64_t k, int split) __attribute__((always_inline)) {
    Vec b[kTileVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) b[v] = load(panel + k * kPanelWidth + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const Vec left = broadcast(a(r, k));
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) sums[split][r][v] += left * b[v];
    }
  };

  int64_t k = 0;
  for (; k + kUnroll <= depth; k += kUnroll) {
    if constexpr (std::is_pointer_v<Upcoming>) __builtin_prefetch(upcoming + k, 0, 2);
#pragma GCC unroll 4
    for (int u = 0; u < kUnroll; ++u) step(k + u, u % kSplits);
  }
#pragma GCC unroll 1
  for (; k < depth; ++k) step(k, 0);

#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) {
      Vec total = sums[0][r][v];
#pragma GCC unroll 4
      for (int split = 1; split < kSplits; ++split) total += sums[split][r][v];
      tile.sums[r][v] = total;
    }
  }
}

template <int kRows, typename Left>
__attribute__((noinline)) void microkernel(const Left a, const float* panel, int64_t depth, Tile& tile) {
  sum_tile<kRows>(a, panel, depth, tile);
}

template <typename Left>
VTGFAST_INLINE void run_microkernel(const Left& a, int rows, const float* panel, int64_t depth, Tile& tile) {
  static_assert(kTileRows == 6);
  if (rows == 6) return microkernel<6>(a, panel, depth, tile);
  if (rows == 5) return microkernel<5>(a, panel, depth, tile);
  if (rows == 4) return microkernel<4>(a, panel, depth, tile);
  if (rows == 3) return microkernel<3>(a, panel, depth, tile);
  if (rows == 2) return microkernel<2>(a, panel, depth, tile);
  return microkernel<1>(a, panel, depth, tile);
}

// The last row fills the places left over.
VTGFAST_INLINE SeparateRows separate(ConstRows a, int rows) {
  SeparateRows found{};
  for (int r = 0; r < kTileRows; ++r) found.rows[r] = a[std::min(r, rows - 1)];
  return found;
}

void pack_plain(ConstRows source, const Panels& panels) {
  const int64_t whole = panels.columns / kPanelWidth, rest = panels.columns % kPanelWidth;
  // A few rows at a time, so that each panel is written in runs of several cache lines.
  constexpr int64_t kRun = 8;
  for (int64_t first = 0; first < panels.depth; first += kRun) {
    const int64_t last = std::min(first + kRun, panels.depth);
    for (int64_t panel = 0; panel < whole; ++panel) {
      for (int64_t k = first; k < last; ++k) {
        const float* from = source[k] + panel * kPanelWidth;
        float* to = panels[panel] + k * kPanelWidth;
        for (int i = 0; i < kPanelWidth; i += kLanes) store(to + i, load(from + i));
      }
    }
    for (int64_t k = first; rest && k < last; ++k) {
      std::copy_n(source[k] + whole * kPanelWidth, rest, panels[whole] + k * kPanelWidth);
    }
  }
}

// Four columns of a panel, from four rows of the source.
VTGFAST_INLINE void transpose_four(ConstRows source, Range depth, float* target) {
  const float* rows[4] = {source[0], source[1], source[2], source[3]};
  int64_t k = depth.begin;
  for (; k + 4 <= depth.end; k += 4) {
    const Quad a = load_quad(rows[0] + k), b = load_quad(rows[1] + k);
    const Quad c = load_quad(rows[2] + k), d = load_quad(rows[3] + k);
    const Quad ab_low = shuffle<0, 4, 1, 5>(a, b), ab_high = shuffle<2, 6, 3, 7>(a, b);
    const Quad cd_low = shuffle<0, 4, 1, 5>(c, d), cd_high = shuffle<2, 6, 3, 7>(c, d);
    store_quad(target + k * kPanelWidth, shuffle<0, 1, 4, 5>(ab_low, cd_low));
    store_quad(target + (k + 1) * kPanelWidth, shuffle<2, 3, 6, 7>(ab_low, cd_low));
    store_quad(target + (k + 2) * kPanelWidth, shuffle<0, 1, 4, 5>(ab_high, cd_high));
    store_quad(target + (k + 3) * kPanelWidth, shuffle<2, 3, 6, 7>(ab_high, cd_high));
  }
  for (; k < depth.end; ++k)
    store_quad(target + k * kPanelWidth, Quad{rows[0][k], rows[1][k], rows[2][k], rows[3][k]});
}

void pack_transposed(ConstRows source, const Panels& panels) {
  // 16 KiB of a panel at a time, which stays in L1 until all its columns are in.
  constexpr int64_t kRun = 4096 / kPanelWidth;
  for (int64_t panel = 0; panel < panels.count(); ++panel) {
    const ConstRows rows = source.from(panel * kPanelWidth);
    const int64_t width = std::min<int64_t>(kPanelWidth, panels.columns - panel * kPanelWidth);
    for (int64_t first = 0; first < panels.depth; first += kRun) {
      const Range depth{first, std::min(first + kRun, panels.depth)};
      int64_t column = 0;
      for (; column + 4 <= width; column += 4)
        transpose_four(rows.from(column), depth, panels[panel] + column);
      for (; column < width; ++column) {
        for (int64_t k = depth.begin; k < depth.end; ++k)
          panels[panel][k * kPanelWidth + column] = rows[column][k];
      }
    }
  }
}

// Up to kStripRows columns of `source`, as tiles of InterleavedRows.
void pack_strip(ConstRows source, int64_t depth, int64_t rows, float* target) {
  const int64_t whole = rows / kTileRows, rest = rows % kTileRows;
  // Rows this far apart defeat the hardware's prefetcher.
  constexpr int64_t kAhead = 8;
  for (int64_t k = 0; k < depth; ++k) {
    const float *row = source[k], *later = source[std::min(k + kAhead, depth - 1)];
    for (int64_t i = 0; i < rows; i += kLineFloats) __builtin_prefetch(later + i);
    if (whole == kStripTiles && k + 1 < depth) {
      // Eight floats move faster than six, and the next k overwrites the two extra.
#pragma GCC unroll 8
      for (int tile = 0; tile < kStripTiles; ++tile) {
        const size_t floats = tile + 1 < kStripTiles ? 8 : kTileRows;
        std::memcpy(target + (tile * depth + k) * kTileRows, row + tile * kTileRows, floats * sizeof(float));
      }
      continue;
    }
    for (int64_t tile = 0; tile < whole; ++tile) {
      std::memcpy(target + (tile * depth + k) * kTileRows, row + tile * kTileRows, kTileRows * sizeof(float));
    }
    if (rest) std::copy_n(row + whole * kTileRows, rest, target + (whole * depth + k) * kTileRows);
  }
}

using Targets = std::array<float*, kTileRows>;

// Every load comes before the first store, or it would wait for a store 4 KiB away as if that were its own.
VTGFAST_INLINE void write_tile(Tile& tile, int rows, int64_t column, int64_t columns, const Targets& targets,
                               const Destination& out) {
  if (out.accumulate || out.bias) {
    finish_tile(tile, 0, rows, column, columns, [&](int64_t r, int64_t at, Vec sums, int lanes) {
      tile.sums[r][(at - column) / kLanes] =
          sums + load((out.accumulate ? targets[r] : out.bias) + at, lanes);
    });
  }
  finish_tile(tile, 0, rows, column, columns,
              [&](int64_t r, int64_t at, Vec sums, int lanes) { store(targets[r] + at, sums, lanes); });
}

VTGFAST_INLINE void prefetch_tile(const Targets& targets, int rows, int64_t column) {
  for (int r = 0; r < rows; ++r) {
    for (int i = 0; i < kPanelWidth; i += kLineFloats) __builtin_prefetch(targets[r] + column + i, 1);
  }
}

// With sizes that the compiler knows, the sums go from their registers straight to the targets.
template <typename Left>
__attribute__((noinline)) void sweep_whole_tiles(const Left a, const Panels b, const Targets targets,
                                                 const Destination out, const Left next) {
  for (int64_t panel = 0; panel < b.columns / kPanelWidth; ++panel) {
    const int64_t column = panel * kPanelWidth;
    prefetch_tile(targets, kTileRows, column);
    Tile tile;
    sum_tile<kTileRows>(a, b[panel], b.depth, tile, next.row_to_fetch(panel));
    write_tile(tile, kTileRows, column, column + kPanelWidth, targets, out);
  }
}

// One tile's rows of a, against every panel. The `next` tile's are fetched on the way.
template <typename Left>
VTGFAST_INLINE void sweep(const Left& a, int rows, const Panels& b, const Destination& out,
                          const Left& next) {
  Targets targets{};
  for (int r = 0; r < rows; ++r) targets[r] = out.rows[r];
  if (rows == kTileRows) sweep_whole_tiles(a, b, targets, out, next);
  const int height = std::is_same_v<Left, SeparateRows> ? std::max(rows, kFewestUnsplitRows) : rows;
  Tile tile;
  for (int64_t panel = rows == kTileRows ? b.columns / kPanelWidth : 0; panel < b.count(); ++panel) {
    prefetch_tile(targets, rows, panel * kPanelWidth);
    run_microkernel(a, height, b[panel], b.depth, tile);
    write_tile(tile, rows, panel * kPanelWidth, b.columns, targets, out);
  }
}

void multiply_block(Operand a, int64_t rows, const Panels& b, const Destination& out) {
  const auto from = [&](int64_t row) { return Destination{out.rows.from(row), out.accumulate, out.bias}; };
  const auto height = [&](int64_t row) { return static_cast<int>(std::min<int64_t>(kTileRows, rows - row)); };
  if (!a.is_transposed) {
    for (int64_t row = 0; row < rows; row += kTileRows) {
      const int64_t next = std::min(row + kTileRows, rows - 1);
      sweep(separate(a.rows.from(row), height(row)), height(row), b, from(row),
            separate(a.rows.from(next), height(next)));
    }
    return;
  }
  const Scratch strip(kStripRows * b.depth);
  for (int64_t first = 0; first < rows; first += kStripRows) {
    const int64_t last = std::min(first + kStripRows, rows);
    pack_strip(a.rows.from(0, first), b.depth, last - first, strip.data());
    for (int64_t row = first; row < last; row += kTileRows) {
      sweep(InterleavedRows{strip.data() + (row - first) * b.depth}, height(row), b, from(row), {});
    }
  }
}

// A few rows times a large transposed b would spend most of their time packing b. In (b^T a^T)^T, b is read
// where it lies and a is packed instead, at the price of writing the results one by one.
bool swapping_pays(Extent extent, Operand a, Operand b) {
  const int64_t padded = round_up(extent.rows, kPanelWidth);
  return !a.is_transposed && b.is_transposed && padded <= extent.rows + kPackingInRows &&
         4 * extent.rows <= std::min(extent.depth, extent.columns) && padded * extent.depth <= kBlockFloats;
}

void multiply_swapped(Extent extent, ConstRows a, ConstRows b, const Destination& out, int threads) {
  parallel_for(threads, threads, [&](int64_t task) {
    const Range columns = share(extent.columns, threads, task, kStripRows);
    if (columns.size() == 0) return;
    const Scratch packed(Panels::floats(extent.depth, extent.rows));
    const Panels panels{packed.data(), extent.depth, extent.rows};
    panels.pack(transposed(a));
    Tile tile;
    for (int64_t column = columns.begin; column < columns.end; column += kTileRows) {
      const int width = static_cast<int>(std::min<int64_t>(kTileRows, columns.end - column));
      for (int64_t first = 0; first < extent.rows; first += kPanelWidth) {
        multiply_tile(b.from(column), width, panels[first / kPanelWidth], extent.depth, tile);
        for (int64_t i = 0; i < std::min<int64_t>(kPanelWidth, extent.rows - first); ++i) {
          float* target = out.rows[first + i] + column;
          const float* base = out.accumulate ? target : out.bias ? out.bias + column : nullptr;
          for (int j = 0; j < width; ++j)
            target[j] = tile.sums[j][i / kLanes][i % kLanes] + (base ? base[j] : 0);
        }
      }
    }
  });
}

struct Grid {
  int64_t row_parts, column_parts;
};

// Every task packs its own columns of b and reads its own rows of a, so cutting either way repeats some work.
Grid choose_grid(Extent extent, int64_t block_depth, int threads) {
  constexpr int64_t kReadingInColumns = 12;
  const int64_t panels = divide_up(extent.columns, kPanelWidth), tiles = divide_up(extent.rows, kTileRows);
  const int64_t fewest = divide_up(panels, kBlockFloats / (block_depth * kPanelWidth));
  Grid best{1, fewest};
  int64_t lowest = std::numeric_limits<int64_t>::max();
  for (int64_t row_parts = 1; row_parts <= std::min<int64_t>(threads, tiles); ++row_parts) {
    const int64_t column_parts = std::min(panels, round_up(fewest, threads / row_parts));
    const int64_t cost = divide_up(row_parts * column_parts, threads) *
                         (divide_up(tiles, row_parts) * kTileRows + kPackingInRows) *
                         (divide_up(panels, column_parts) * kPanelWidth + kReadingInColumns);
    if (cost < lowest) lowest = cost, best = {row_parts, column_parts};
  }
  return best;
}

}  // namespace

void Panels::pack(Operand source) const {
  if (columns % kPanelWidth) std::fill_n((*this)[count() - 1], depth * kPanelWidth, 0.0f);
  source.is_transposed ? pack_transposed(source.rows, *this) : pack_plain(source.rows, *this);
}

void multiply_tile(ConstRows a, int rows, const float* panel, int64_t depth, Tile& tile) {
  run_microkernel(separate(a, rows), rows, panel, depth, tile);
}

void multiply_into(ConstRows a, int64_t rows, const Panels& b, const Destination& out) {
  const int64_t step = std::max<int64_t>(1, kBlockFloats / 2 / (b.depth * kPanelWidth)) * kPanelWidth;
  for (int64_t first = 0; first < b.columns; first += step) {
    multiply_block(plain(a), rows, b.slice({first, std::min(first + step, b.columns)}),
                   {out.rows.from(0, first), out.accumulate, out.bias ? out.bias + first : nullptr});
  }
}

void gemm(Extent extent, Operand a, Operand b, Destination out, int threads) {
  if (extent.rows == 0 || extent.columns == 0) return;
  // One block even at depth 0, which writes the bias or zeros.
  const int64_t blocks =
      std::max<int64_t>(1, divide_up(extent.depth, a.is_transposed ? kBlockDepth : 2 * kBlockDepth));
  const int64_t block_depth = std::max<int64_t>(1, divide_up(extent.depth, blocks));
  threads = threads_for(round_up(extent.rows, kTileRows) * extent.columns * extent.depth, threads);
  if (swapping_pays(extent, a, b)) return multiply_swapped(extent, a.rows, b.rows, out, threads);
  const Grid grid = choose_grid(extent, block_depth, threads);

  parallel_for(threads, grid.row_parts * grid.column_parts, [&](int64_t task) {
    const Range rows = share(extent.rows, grid.row_parts, task / grid.column_parts, kTileRows);
    const Range columns = share(extent.columns, grid.column_parts, task % grid.column_parts, kPanelWidth);
    const Scratch packed(Panels::floats(block_depth, columns.size()));
    Destination own{out.rows.from(rows.begin, columns.begin), out.accumulate,
                    out.bias ? out.bias + columns.begin : nullptr};
    for (int64_t block = 0; block < blocks; ++block) {
      const Range depth = share(extent.depth, blocks, block);
      const Panels panels{packed.data(), depth.size(), columns.size()};
      panels.pack(b.from(depth.begin, columns.begin));
      multiply_block(a.from(rows.begin, depth.begin), rows.size(), panels, own);
      own = add_into(own.rows);
    }
  });
}

void add_column_sums(ConstRows source, int64_t rows, int64_t columns, float* sums) {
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

void write_column_sums(ConstRows source, int64_t rows, int64_t columns, float* sums) {
  if (!sums) return;
  std::fill_n(sums, columns, 0.0f);
  add_column_sums(source, rows, columns, sums);
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET

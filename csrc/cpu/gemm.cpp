#include "cpu/gemm.h"

#include <limits>

namespace vtgfast::cpu::VTGFAST_TARGET {
namespace {

// A task's packed block of b stays in L2 while all of a streams past it: half of the 512 KiB that AVX2
// machines have at least, or of the 1 MiB that come with AVX-512.
constexpr int64_t kBlockFloats = kLanes == 16 ? 128 * 1024 : 64 * 1024;
constexpr int64_t kBlockDepth = kIsFloat32 ? 256 : 512;

int64_t panels_within(int64_t floats, int64_t depth) {
  return std::max<int64_t>(1, floats / std::max<int64_t>(1, Panels::floats(depth, kPanelWidth)));
}

// Of nearly equal blocks that are at most `most` deep.
int64_t even_depth(int64_t depth, int64_t most) {
  return depth == 0 ? 1 : round_up(divide_up(depth, divide_up(depth, most)), kDepthStep);
}

#ifndef VTGFAST_BFLOAT16
// A few rows times a large transposed b would spend most of their time packing b. In (b^T a^T)^T, b is read
// where it lies and a is packed instead, at the price of writing the results one by one.
bool swapping_pays(Extent extent, Operand a, Operand b) {
  const int64_t padded = round_up(extent.rows, kPanelWidth);
  return !a.is_transposed && b.is_transposed && padded <= extent.rows + kPackingInRows &&
         4 * extent.rows <= std::min(extent.depth, extent.columns) && padded * extent.depth <= kBlockFloats;
}

void multiply_swapped(Extent extent, ConstRows a, ConstRows b, const Destination& out, int threads) {
  parallel_for(threads, threads, [&](int64_t task) {
    const Range columns = share(extent.columns, threads, task, 8 * kTileRows);
    if (columns.size() == 0) return;
    const Scratch packed(Panels::floats(extent.depth, extent.rows));
    const Panels panels{packed.data(), extent.depth, extent.rows};
    panels.pack(transposed(a));
    const LeftRows left(plain(b), extent.columns, extent.depth);
    Tile tile;
    for (int64_t column = columns.begin; column < columns.end; column += kTileRows) {
      const int width = static_cast<int>(std::min<int64_t>(kTileRows, columns.end - column));
      for (int64_t first = 0; first < extent.rows; first += kPanelWidth) {
        left.multiply(column, width, panels[first / kPanelWidth], tile);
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
#endif

struct Grid {
  int64_t row_parts, column_parts;
};

// Every task packs its own columns of b and reads its own rows of a, so cutting either way repeats some work.
Grid choose_grid(Extent extent, int64_t block_depth, int64_t packing_in_rows, int threads) {
  constexpr int64_t kReadingInColumns = kIsFloat32 ? 12 : 48;
  const int64_t panels = divide_up(extent.columns, kPanelWidth), tiles = divide_up(extent.rows, kTileRows);
  const int64_t fewest = divide_up(panels, panels_within(kBlockFloats, block_depth));
  Grid best{1, fewest};
  int64_t lowest = std::numeric_limits<int64_t>::max();
  for (int64_t row_parts = 1; row_parts <= std::min<int64_t>(threads, tiles); ++row_parts) {
    const int64_t column_parts = std::min(panels, round_up(fewest, threads / row_parts));
    const int64_t cost = divide_up(row_parts * column_parts, threads) *
                         (divide_up(tiles, row_parts) * kTileRows + packing_in_rows) *
                         (divide_up(panels, column_parts) * kPanelWidth + kReadingInColumns);
    if (cost < lowest) lowest = cost, best = {row_parts, column_parts};
  }
  return best;
}

// Calls `body(rows, columns)` on each part of the result.
template <typename Body>
void for_each_part(Extent extent, Grid grid, int threads, const Body& body) {
  parallel_for(threads, grid.row_parts * grid.column_parts, [&](int64_t task) {
    const Range rows = share(extent.rows, grid.row_parts, task / grid.column_parts, kTileRows);
    const Range columns = share(extent.columns, grid.column_parts, task % grid.column_parts, kPanelWidth);
    body(rows, columns);
  });
}

int threads_for_product(Extent extent, int threads) {
  return threads_for(round_up(extent.rows, kTileRows) * extent.columns * extent.depth, threads);
}

}  // namespace

void multiply_into(SourceRows a, int64_t rows, const Panels& b, const Destination& out) {
  const int64_t step = panels_within(kIsFloat32 ? kBlockFloats / 2 : kBlockFloats, b.depth) * kPanelWidth;
  for (int64_t first = 0; first < b.columns; first += step)
    multiply_block(plain(a), rows, b.slice({first, std::min(first + step, b.columns)}), out.from(0, first));
}

void gemm(Extent extent, Operand a, Operand b, Destination out, int threads) {
  if (extent.rows == 0 || extent.columns == 0) return;
  // Sums that are written as bfloat16 take one block, so that they are rounded once.
  const int64_t most = is_rounded(out.rows) ? extent.depth : a.is_transposed ? kBlockDepth : 2 * kBlockDepth;
  const int64_t block_depth = even_depth(extent.depth, most);
  threads = threads_for_product(extent, threads);
#ifndef VTGFAST_BFLOAT16
  if (swapping_pays(extent, a, b)) return multiply_swapped(extent, a.rows, b.rows, out, threads);
#endif
  const Grid grid = choose_grid(extent, block_depth, kPackingInRows, threads);
  for_each_part(extent, grid, threads, [&](Range rows, Range columns) {
    const Scratch packed(Panels::floats(block_depth, columns.size()));
    const Destination own = out.from(rows.begin, columns.begin);
    // One block even at depth 0, which writes the bias or zeros.
    for (int64_t first = 0; first == 0 || first < extent.depth; first += block_depth) {
      const Panels panels{packed.data(), std::min(block_depth, extent.depth - first), columns.size()};
      panels.pack(b.from(first, columns.begin));
      multiply_block(a.from(rows.begin, first), rows.size(), panels, first ? add_into(own.rows) : own);
    }
  });
}

PackedMatrix::PackedMatrix(Operand source, int64_t depth, int64_t columns, int threads, int64_t block_depth)
    : depth_(depth),
      columns_(columns),
      block_depth_(block_depth ? block_depth : even_depth(depth, 2 * kBlockDepth)),
      packed_(divide_up(depth, block_depth_) * Panels::floats(block_depth_, columns)) {
  threads = threads_for(depth * columns * kPackingInRows, threads);
  const int64_t blocks = divide_up(depth, block_depth_),
                parts = divide_up(threads, std::max<int64_t>(1, blocks));
  parallel_for(threads, blocks * parts, [&](int64_t task) {
    const int64_t first = task / parts * block_depth_;
    const Range own = share(columns, parts, task % parts, kPanelWidth);
    if (own.size() > 0) block_at(first).slice(own).pack(source.from(first, own.begin));
  });
}

void PackedMatrix::multiply(SourceRows a, int64_t rows, const Destination& out, int threads) const {
  if (rows == 0) return;
  const Extent extent{rows, columns_, depth_};
  threads = threads_for_product(extent, threads);
  // Reading panels that another core holds costs a part of what packing them does.
  const Grid grid = choose_grid(extent, block_depth_, kPackingInRows / 2, threads);
  for_each_part(extent, grid, threads, [&](Range own_rows, Range columns) {
    const Destination own = out.from(own_rows.begin, columns.begin);
    for (int64_t first = 0; first < depth_; first += block_depth_) {
      multiply_block(plain(a.from(own_rows.begin, first)), own_rows.size(), block_at(first).slice(columns),
                     first ? add_into(own.rows) : own);
    }
  });
}

void write_column_sums(ConstRows source, int64_t rows, int64_t columns, float* sums) {
  if (!sums) return;
  std::fill_n(sums, columns, 0.0f);
  add_column_sums(source, rows, columns, sums);
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET

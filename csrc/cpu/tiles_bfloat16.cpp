// Products of bfloat16 with float32 sums, by AVX-512's dot product or by AMX. Both multiply pairs of
// neighbours along the depth, so both operands are packed as such pairs, and floats are rounded on the way.
#include "cpu/tiles.h"

#ifdef VTGFAST_AMX
#include "cpu/amx.h"
#endif

namespace vtgfast::cpu::VTGFAST_TARGET {
namespace {

// Rows of a that are packed at once. Those of a transposed a are whole cache lines of its memory.
constexpr int64_t kPlainStrip = kTileRows == 6 ? 24 : kTileRows, kTransposedStrip = 96;

VTGFAST_INLINE int lanes_left(int64_t count) {
  return static_cast<int>(std::clamp<int64_t>(count, 0, kLanes));
}

VTGFAST_INLINE Halves rounded(const float* source, int lanes) { return to_bfloat16(load(source, lanes)); }
VTGFAST_INLINE Halves rounded(const BFloat16* source, int lanes) { return load_narrow(&source->bits, lanes); }

// A vector of pairs of neighbours in one row, from `at` on. Past `count` they are zeros.
template <typename Float>
VTGFAST_INLINE Vec pairs_along(const Float* row, int64_t at, int64_t count) {
#ifdef __AVX512BF16__
  if (at + 2 * kLanes <= count) {
    if constexpr (std::is_same_v<Float, float>) {
      return reinterpret_cast<Vec>(_mm512_cvtne2ps_pbh(load(row + at + kLanes), load(row + at)));
    } else {
      return _mm512_loadu_ps(row + at);
    }
  }
#endif
  Halves halves[2] = {};
  for (int i = 0; i < 2 && at < count; ++i, at += kLanes)
    halves[i] = rounded(row + at, lanes_left(count - at));
  Vec pairs;
  std::memcpy(&pairs, halves, sizeof(pairs));
  return pairs;
}

// A vector of pairs from rows k and k + 1. Past `depth` they are zeros.
template <typename Float>
VTGFAST_INLINE Vec pairs_across(RowsOf<Float> rows, int64_t k, int64_t depth, int64_t at, int lanes) {
  if (k >= depth || lanes == 0) return Vec{};
  const Bits second = k + 1 < depth ? zero_extend(rounded(rows[k + 1] + at, lanes)) : Bits{};
  return reinterpret_cast<Vec>(zero_extend(rounded(rows[k] + at, lanes)) | second << 16);
}

template <typename Float>
void pack_plain(const RowsOf<Float> source, const Panels panels) {
  constexpr int64_t kRun = 8;  // so that each panel is written in runs of several cache lines
  const int64_t pairs = packed_depth(panels.depth);
  for (int64_t first = 0; first < pairs; first += kRun) {
    for (int64_t panel = 0; panel < panels.count(); ++panel) {
      float* const target = panels[panel];
      for (int64_t k = first; k < std::min(first + kRun, pairs); ++k) {
#pragma GCC unroll 4
        for (int i = 0; i < kPanelWidth; i += kLanes) {
          const int64_t at = panel * kPanelWidth + i;
          store(target + k * kPanelWidth + i,
                pairs_across(source, 2 * k, panels.depth, at, lanes_left(panels.columns - at)));
        }
      }
    }
  }
}

template <typename Float>
void pack_transposed(const RowsOf<Float> source, const Panels panels) {
  const int64_t pairs = packed_depth(panels.depth);
  for (int64_t column = 0; column < panels.count() * kPanelWidth; column += kLanes) {
    float* const target = panels[column / kPanelWidth] + column % kPanelWidth;
    for (int64_t k = 0; k < pairs; k += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        square[i] =
            column + i < panels.columns ? pairs_along(source[column + i], 2 * k, panels.depth) : Vec{};
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (k + i < pairs) store(target + (k + i) * kPanelWidth, square[i]);
      }
    }
  }
}

// `target` has room for whole vectors of pairs, and for whole squares of them.
template <typename Float>
void pack_left(const RowsOf<Float> source, bool is_transposed, int64_t rows, int64_t depth,
               const Rows target) {
  const int64_t pairs = packed_depth(depth);
  for (int64_t row = 0; !is_transposed && row < rows; ++row) {
    const Float* from = source[row];
    float* to = target[row];
    for (int64_t k = 0; k < pairs; k += kLanes) store(to + k, pairs_along(from, 2 * k, depth));
  }
  for (int64_t k = 0; is_transposed && k < pairs; k += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        square[i] = pairs_across(source, 2 * (k + i), depth, row, lanes_left(rows - row));
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(target.data + (row + i) * target.stride + k, square[i]);
    }
  }
}

#ifdef VTGFAST_AMX
thread_local int claims = 0;  // LeftRows may nest

VTGFAST_INLINE void sum_tile(ConstRows a, int height, const float* panel, int64_t pairs, Tile& tile) {
  float* const sums = reinterpret_cast<float*>(tile.sums);
  if (height <= matrix_unit::kSide) return matrix_unit::multiply<1>(a.data, a.stride, panel, pairs, sums);
  matrix_unit::multiply<2>(a.data, a.stride, panel, pairs, sums);
}
#else
template <int kRows = kTileRows>
VTGFAST_INLINE void sum_tile(ConstRows a, int height, const float* panel, int64_t pairs, Tile& tile) {
  if constexpr (kRows > 1) {
    if (height < kRows) return sum_tile<kRows - 1>(a, height, panel, pairs, tile);
  }
  Vec sums[kRows][kTileVectors] = {};
#pragma GCC unroll 2
  for (int64_t k = 0; k < pairs; ++k) {
    Bits b[kTileVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v)
      b[v] = reinterpret_cast<Bits>(load(panel + k * kPanelWidth + v * kLanes));
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      uint32_t pair;
      std::memcpy(&pair, a.data + r * a.stride + k, sizeof(pair));
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) sums[r][v] = add_pair_products(sums[r][v], Bits{} + pair, b[v]);
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) tile.sums[r][v] = sums[r][v];
  }
}
#endif

template <typename Float>
void multiply_strip(const LeftRows& a, int64_t rows, const Panels b, const RowsOf<Float> out, bool accumulate,
                    const float* bias, UpcomingRows next) {
  Tile tile;
  for (int64_t row = 0; row < rows; row += kTileRows) {
    const int height = static_cast<int>(std::min<int64_t>(kTileRows, rows - row));
    Float* targets[kTileRows];
    for (int r = 0; r < height; ++r) targets[r] = out[row + r];
    for (int64_t panel = 0; panel < b.count(); ++panel) {
      const int64_t column = panel * kPanelWidth;
      for (int r = 0; r < height; ++r) prefetch_row(targets[r] + column, kPanelWidth);
      next.take_turn();
      a.multiply(row, height, b[panel], tile);
      const auto write = [&](const auto& base) {
        finish_tile(tile, 0, height, column, b.columns, [&](int64_t r, int64_t at, Vec sums, int lanes) {
          store(targets[r] + at, sums + base(r, at, lanes), lanes);
        });
      };
      if (accumulate) {
        write([&](int64_t r, int64_t at, int lanes) { return load(targets[r] + at, lanes); });
      } else {
        write([&](int64_t, int64_t at, int lanes) { return bias ? load(bias + at, lanes) : Vec{}; });
      }
    }
  }
}

}  // namespace

void Panels::pack(Operand source) const {
  source.rows.visit(
      [&](auto rows) { source.is_transposed ? pack_transposed(rows, *this) : pack_plain(rows, *this); });
}

LeftRows::LeftRows(Operand a, int64_t rows, int64_t depth)
    : memory_(round_up(rows, kLanes) * odd_stride(packed_depth(depth))),
      rows_{memory_.data(), odd_stride(packed_depth(depth))},
      depth_(depth) {
  a.rows.visit(
      [&](auto source) { pack_left(source, a.is_transposed, rows, depth, {memory_.data(), rows_.stride}); });
#ifdef VTGFAST_AMX
  if (claims++ == 0) matrix_unit::claim();
#endif
}

LeftRows::~LeftRows() {
#ifdef VTGFAST_AMX
  if (--claims == 0) matrix_unit::release();
#endif
}

void LeftRows::multiply(int64_t row, int height, const float* panel, Tile& tile, Lookahead) const {
  sum_tile({rows_.data + row * rows_.stride, rows_.stride}, height, panel, packed_depth(depth_), tile);
}

void multiply_block(Operand a, int64_t rows, const Panels& b, const Destination& out) {
  const int64_t strip = a.is_transposed ? kTransposedStrip : kPlainStrip;
  for (int64_t first = 0; first < rows; first += strip) {
    const int64_t last = std::min(first + strip, rows);
    const int64_t count = std::min(strip, rows - last), turns = divide_up(strip, kTileRows) * b.count();
    UpcomingRows next;
    a.from(count ? last : 0, 0).rows.visit([&](auto later) {
      next = a.is_transposed ? UpcomingRows(later, b.depth, count, turns)
                             : UpcomingRows(later, count, b.depth, turns);
    });
    const LeftRows left(a.from(first, 0), last - first, b.depth);
    out.rows.from(first).visit(
        [&](auto target) { multiply_strip(left, last - first, b, target, out.accumulate, out.bias, next); });
  }
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET

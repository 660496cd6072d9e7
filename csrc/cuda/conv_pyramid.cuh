// conv_pyramid: bias, LayerNorm, ReLU and mask after each round's batched product, and the packing around it.
#pragma once

#include "cuda/device.cuh"

namespace vtgfast::cuda {
namespace {

constexpr float kNormEpsilon = 1e-5f;
constexpr int kNormThreads = 128, kNormWarps = kNormThreads / kWarp;
constexpr int kWarpRows = 4, kBlockRows = kNormWarps * kWarpRows;  // in the backward pass

VTGFAST_DEVICE int64_t length_of(const PyramidShape& s, int64_t sample) {
  return s.lengths ? Max{}(least(s.lengths[sample], s.frames), int64_t{0}) : s.frames;
}

VTGFAST_DEVICE float relu(float x) { return x <= 0.0f ? 0.0f : x; }  // keeps NaN

VTGFAST_DEVICE void* stage_vector(const StageTensors& stage, int64_t which) {
  return which == 0 ? stage.conv_bias : which == 1 ? stage.norm_weight : stage.norm_bias;
}

// A stage is D + 3 rows of work: its weight's, then its three vectors.
__host__ VTGFAST_DEVICE int64_t parameter_elements(const PyramidShape& s) {
  return s.stages * (s.width + 3) * s.width;
}

template <typename T, int V>
VTGFAST_DEVICE void pack_parameters(const PyramidPrepare& a, int64_t i) {
  const int64_t width = a.shape.width, d = i % width;
  const int64_t stage = i / width / (width + 3), row = i / width % (width + 3);
  if (row >= width) {
    const int64_t at = (stage * 3 + row - width) * width + d;
    return store<T>(a.vectors, at, load<T, V>(stage_vector(a.stage[stage], row - width), d));
  }
  const int64_t from = 2 * (row * width + d);
  const Floats<V> mixed[2] = {load<T, V>(a.stage[stage].conv_weight, from),
                              load<T, V>(a.stage[stage].conv_weight, from + V)};
#pragma unroll
  for (int tap = 0; tap < 2; ++tap) {
    Floats<V> taps;
#pragma unroll
    for (int v = 0; v < V; ++v) taps[v] = mixed[(2 * v + tap) / V][(2 * v + tap) % V];
    store<T>(a.weights, ((stage * width + row) * 2 + tap) * width + d, taps);
  }
}

template <typename T, int V>
VTGFAST_DEVICE void spread_frames(const PyramidPrepare& a, int64_t i) {
  const PyramidShape& s = a.shape;
  const int64_t d = i % s.width, sample = i / s.width / s.frames, t = i / s.width % s.frames;
  const int64_t paired = s.frames / 2 * 2;
  const bool real = t < length_of(s, sample);
  Floats<V> frame = load_if<T, V>(real, a.x, i);
  if (a.pairs && t < paired) store<T>(a.pairs, (sample * paired + t) * s.width + d, frame);
#pragma unroll
  for (int v = 0; v < V; ++v) frame[v] = relu(frame[v]);
  for (int level = s.levels - 1; level >= 0 && s.depth[level] == 0; --level) {
    const int64_t position = sample * s.positions + s.offset[level] + t;
    store<T>(a.features, position * s.width + d, frame);
    if (d == 0) a.mask[position] = real;
  }
}

template <typename T, int V>
__global__ void __launch_bounds__(kThreads)
    conv_pyramid_prepare_kernel(const __grid_constant__ PyramidPrepare a) {
  const PyramidShape& s = a.shape;
  const int64_t parameters = parameter_elements(s);
  for (int64_t i = grid_thread() * V; i < parameters + s.batch * s.frames * s.width;
       i += grid_threads() * V) {
    i < parameters ? pack_parameters<T, V>(a, i) : spread_frames<T, V>(a, i - parameters);
  }
}

// Where a row of a round goes: to the features if this is its level's last stage, else to the next pairs.
struct Destination {
  int64_t row;
  bool kept;  // an odd last position has no partner
  bool real;

  VTGFAST_DEVICE Destination(const PyramidRound& a, int level, int64_t source) {
    const PyramidShape& s = a.shape;
    const int64_t size = s.frames >> (a.round + 1), sample = source / size, j = source - sample * size;
    const bool last = s.depth[level] == a.round + 1;
    const int64_t paired = size / 2 * 2;
    kept = last || j < paired;
    real = kept && j < length_of(s, sample) >> (a.round + 1);
    row = last ? sample * s.positions + s.offset[level] + j : (level * s.batch + sample) * paired + j;
  }
};

template <typename T, int V>
VTGFAST_DEVICE Floats<V> load_biased(const PyramidRound& a, int level, int64_t row, int64_t d) {
  const Floats<V> bias = load<T, V>(a.vectors, level * 3 * a.shape.width + d);
  Floats<V> values = load<float, V>(a.convolved, row * a.shape.width + d);
#pragma unroll
  for (int v = 0; v < V; ++v) values[v] += bias[v];
  return values;
}

// A warp a row. The second and third reads of the row hit L1.
template <typename T, int V>
__global__ void __launch_bounds__(kNormThreads)
    conv_pyramid_forward_kernel(const __grid_constant__ PyramidForward a) {
  const PyramidShape& s = a.shape;
  const int64_t rows = s.batch * (s.frames >> (a.round + 1));
  for (int64_t row = grid_warp(); row < a.levels * rows; row += grid_warps()) {
    const int level = row / rows;
    const bool last = s.depth[level] == a.round + 1;
    const Destination to(a, level, row - level * rows);
    float mean = 0.0f, scale = 0.0f;
    if (to.real) {
      for (int64_t d = lane() * V; d < s.width; d += kWarp * V) {
        const Floats<V> values = load_biased<T, V>(a, level, row, d);
#pragma unroll
        for (int v = 0; v < V; ++v) mean += values[v];
      }
      mean = warp_reduce<Sum>(mean) / s.width;
      float squares = 0.0f;
      for (int64_t d = lane() * V; d < s.width; d += kWarp * V) {
        const Floats<V> values = load_biased<T, V>(a, level, row, d);
#pragma unroll
        for (int v = 0; v < V; ++v) squares += (values[v] - mean) * (values[v] - mean);
      }
      scale = rsqrtf(warp_reduce<Sum>(squares) / s.width + kNormEpsilon);
    }
    for (int64_t d = lane() * V; d < s.width && to.kept; d += kWarp * V) {
      Floats<V> values = {};
      if (to.real) {
        const Floats<V> gain = load<T, V>(a.vectors, (level * 3 + 1) * s.width + d);
        const Floats<V> shift = load<T, V>(a.vectors, (level * 3 + 2) * s.width + d);
        values = load_biased<T, V>(a, level, row, d);
#pragma unroll
        for (int v = 0; v < V; ++v) values[v] = relu(fmaf((values[v] - mean) * scale, gain[v], shift[v]));
      }
      store<T>(last ? a.features : a.pairs, to.row * s.width + d, values);
    }
    if (lane() == 0) {
      a.moments[2 * row] = mean;
      a.moments[2 * row + 1] = scale;
      if (last) a.mask[to.row] = to.real;
    }
  }
}

// One row in the backward pass. Padding reads a valid row and selects zeros, so that loads need no branch.
template <typename T, int V>
struct NormRow {
  int64_t row, upstream;
  bool real;
  float mean, scale;

  // The normalized values, and the gradient that passes the ReLU.
  VTGFAST_DEVICE void read(const PyramidBackward& a, int level, int64_t d, const Floats<V>& gain,
                           const Floats<V>& shift, Floats<V>& normalized, Floats<V>& grad) const {
    const bool last = a.shape.depth[level] == a.round + 1;
    grad = load<T, V>(last ? a.d_features : a.d_pairs, upstream * a.shape.width + d);
    normalized = load_biased<T, V>(a, level, row, d);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      normalized[v] = real ? (normalized[v] - mean) * scale : 0.0f;
      if (!real || fmaf(normalized[v], gain[v], shift[v]) <= 0.0f) grad[v] = 0.0f;
    }
  }
};

// With g = grad gain and x the normalized row: d_convolved = scale (g - mean(g) - x mean(g x)).
template <typename T, int V>
__global__ void __launch_bounds__(kNormThreads)
    conv_pyramid_backward_kernel(const __grid_constant__ PyramidBackward a) {
  __shared__ Floats<V> by_warp[3][kNormWarps][kWarp];
  const PyramidShape& s = a.shape;
  const int64_t rows = s.batch * (s.frames >> (a.round + 1)), tiles = ceil_div(rows, kBlockRows);
  for (int64_t index = blockIdx.x; index < a.levels * tiles; index += gridDim.x) {
    const int level = index / tiles;
    const int64_t first = (index - level * tiles) * kBlockRows + warp() * kWarpRows;
    NormRow<T, V> mine[kWarpRows];
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const int64_t source = least(first + r, rows - 1), row = level * rows + source;
      const Destination to(a, level, source);
      mine[r] = {row, to.kept ? to.row : 0, to.real && first + r < rows, a.moments[2 * row],
                 a.moments[2 * row + 1]};
    }

    float mean_g[kWarpRows] = {}, mean_gx[kWarpRows] = {};
    for (int64_t d = lane() * V; d < s.width; d += kWarp * V) {
      const Floats<V> gain = load<T, V>(a.vectors, (level * 3 + 1) * s.width + d);
      const Floats<V> shift = load<T, V>(a.vectors, (level * 3 + 2) * s.width + d);
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) {
        Floats<V> x, grad;
        mine[r].read(a, level, d, gain, shift, x, grad);
#pragma unroll
        for (int v = 0; v < V; ++v) mean_g[r] += grad[v] * gain[v], mean_gx[r] += grad[v] * gain[v] * x[v];
      }
    }
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      mean_g[r] = warp_reduce<Sum>(mean_g[r]) / s.width;
      mean_gx[r] = warp_reduce<Sum>(mean_gx[r]) / s.width;
    }

    for (int64_t from = 0; from < s.width; from += kWarp * V) {
      const int64_t d = from + lane() * V;
      if (d < s.width) {
        const Floats<V> gain = load<T, V>(a.vectors, (level * 3 + 1) * s.width + d);
        const Floats<V> shift = load<T, V>(a.vectors, (level * 3 + 2) * s.width + d);
        Floats<V> d_bias = {}, d_gain = {}, d_shift = {};
#pragma unroll
        for (int r = 0; r < kWarpRows; ++r) {
          Floats<V> x, grad, d_convolved;
          mine[r].read(a, level, d, gain, shift, x, grad);
#pragma unroll
          for (int v = 0; v < V; ++v) {
            // Rounded as in mean_g, so that a row of one channel gives exactly 0.
            d_convolved[v] = mine[r].scale * (__fmul_rn(grad[v], gain[v]) - mean_g[r] - x[v] * mean_gx[r]);
            d_bias[v] += d_convolved[v];
            d_gain[v] += grad[v] * x[v];
            d_shift[v] += grad[v];
          }
          if (first + r < rows)
            store<T>(a.d_convolved, ((first + r) * a.levels + level) * s.width + d, d_convolved);
        }
        by_warp[0][warp()][lane()] = d_bias;
        by_warp[1][warp()][lane()] = d_gain;
        by_warp[2][warp()][lane()] = d_shift;
      }
      __syncthreads();
      if (warp() < 3 && d < s.width) {
        Floats<V> sum = {};
#pragma unroll
        for (int w = 0; w < kNormWarps; ++w) {
          const Floats<V> part = by_warp[warp()][w][lane()];
#pragma unroll
          for (int v = 0; v < V; ++v) sum[v] += part[v];
        }
        add_atomically(a.d_vectors + (level * 3 + warp()) * s.width + d, sum);
      }
      __syncthreads();
    }
  }
}

template <typename T, int V>
VTGFAST_DEVICE void unpack_gradients(const PyramidFinish& a, int64_t i) {
  const int64_t width = a.shape.width, d = i % width;
  const int64_t stage = i / width / (width + 3), row = i / width % (width + 3);
  if (row >= width) {
    const int64_t at = (stage * 3 + row - width) * width + d;
    return store<T>(stage_vector(a.d_stage[stage], row - width), d, load<float, V>(a.d_vectors, at));
  }
  const int64_t from = (stage * width + row) * 2 * width + d;
  const Floats<V> taps[2] = {load<float, V>(a.d_weights, from), load<float, V>(a.d_weights, from + width)};
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    Floats<V> mixed;
#pragma unroll
    for (int v = 0; v < V; ++v) mixed[v] = taps[(part * V + v) % 2][(part * V + v) / 2];
    store<T>(a.d_stage[stage].conv_weight, 2 * (row * width + d) + part * V, mixed);
  }
}

template <typename T, int V>
VTGFAST_DEVICE void gather_frames(const PyramidFinish& a, int64_t i) {
  const PyramidShape& s = a.shape;
  const int64_t d = i % s.width, sample = i / s.width / s.frames, t = i / s.width % s.frames;
  const int64_t paired = s.frames / 2 * 2;
  Floats<V> sum = {};
  if (t < length_of(s, sample)) {
    const Floats<V> frame = load<T, V>(a.x, i);
    sum = load_if<T, V>(a.d_pairs && t < paired, a.d_pairs, (sample * paired + t) * s.width + d);
    for (int level = s.levels - 1; level >= 0 && s.depth[level] == 0; --level) {
      const Floats<V> grad =
          load<T, V>(a.d_features, (sample * s.positions + s.offset[level] + t) * s.width + d);
#pragma unroll
      for (int v = 0; v < V; ++v) sum[v] += frame[v] <= 0.0f ? 0.0f : grad[v];
    }
  }
  store<T>(a.d_x, i, sum);
}

template <typename T, int V>
__global__ void __launch_bounds__(kThreads)
    conv_pyramid_finish_kernel(const __grid_constant__ PyramidFinish a) {
  const PyramidShape& s = a.shape;
  const int64_t parameters = parameter_elements(s), frames = a.d_x ? s.batch * s.frames * s.width : 0;
  for (int64_t i = grid_thread() * V; i < parameters + frames; i += grid_threads() * V) {
    i < parameters ? unpack_gradients<T, V>(a, i) : gather_frames<T, V>(a, i - parameters);
  }
}

}  // namespace
}  // namespace vtgfast::cuda

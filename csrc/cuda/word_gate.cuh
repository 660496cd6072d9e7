// word_gate: everything between the projections of frames and words and the gated frames.
//
//   score[t, n] = p . tanh(frame_term[t] + b + query[n])     query = w_q word
//   logit[t]    = b_g + sum_n softmax(score[t])[n] value[n]  value = w_g word
//   out[t]      = frame[t] sigmoid(logit[t])
#pragma once

#include <type_traits>

#include "cuda/device.cuh"

namespace vtgfast::cuda {
namespace {

constexpr int kGateWide = 4;  // the terms are float32, so 16 bytes
// In the kernels that work by frame, a warp holds kFrames frames by kChunks x 32 x V channels in registers.
constexpr int kFrames = 2, kChunks = 4;
// In the one that works by channel, a block has 32 channels, and takes kWordGroup words between barriers.
constexpr int kGateThreads = 128, kGateWarps = kGateThreads / kWarp;
constexpr int kWarpFrames = 16, kBlockFrames = kGateWarps * kWarpFrames, kWordGroup = 8;

// tanh.approx has a relative error of 2^-11, as rounding to float16 has.
template <typename T>
VTGFAST_DEVICE float tanh_for(float x) {
#ifdef __CUDA_ARCH__
  if constexpr (!std::is_same_v<T, float>) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  } else
#endif
    return tanhf(x);
}

VTGFAST_DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

// One past the sample's last real word. The whole warp must call it.
VTGFAST_DEVICE int word_extent(const GateShape& s, int64_t sample) {
  if (!s.word_mask) return s.words;
  int64_t extent = 0;
#pragma unroll 1
  for (int n = lane(); n < s.words; n += kWarp) {
    if (s.word_mask[sample * s.words + n]) extent = n + 1;
  }
  return warp_reduce<Max>(extent);
}

// A warp's frames. Those past the end repeat the last one, so that loads need no branch.
struct FrameTile {
  int64_t sample, first_row;
  int last;    // of the frames that exist
  int extent;  // of the words; 0 if no frame is real
  bool real[kFrames];

  VTGFAST_DEVICE bool inside(int f) const { return f <= last; }
  VTGFAST_DEVICE int64_t row(int f) const { return first_row + (inside(f) ? f : last); }

  VTGFAST_DEVICE FrameTile(const GateShape& s, int64_t tile) {
    const int64_t tiles = ceil_div(s.frames, kFrames);
    sample = tile / tiles;
    const int64_t t = (tile - sample * tiles) * kFrames;
    first_row = sample * s.frames + t;
    last = least(s.frames - t, kFrames) - 1;
    bool any = false;
#pragma unroll
    for (int f = 0; f < kFrames; ++f) {
      real[f] = inside(f) && is_real(s.frame_mask, row(f));
      any |= real[f];
    }
    extent = word_extent(s, sample);
    if (!any) extent = 0;
  }
};

// A lane's channels within one slab. Chunks lie a constant apart, so that they share one address register.
template <int V>
struct Slab {
  static constexpr int kStep = kWarp * V, kWidth = kChunks * kStep;
  int first, left;

  VTGFAST_DEVICE Slab(int from, int width) : first(from + lane() * V), left(width - first) {}
  VTGFAST_DEVICE bool inside(int c) const { return c * kStep < left; }

  // Chunk c of the row that starts at element `row`; zeros past the row's end.
  template <typename T>
  VTGFAST_DEVICE Floats<V> read(const void* base, int64_t row, int c) const {
    return load_if<T, V>(inside(c), static_cast<const T*>(base) + row + first, c * kStep);
  }

  template <typename T>
  VTGFAST_DEVICE void write(void* base, int64_t row, int c, const Floats<V>& values) const {
    if (inside(c)) store<T>(static_cast<T*>(base) + row + first, c * kStep, values);
  }
};

template <typename T, int V>
__global__ void __launch_bounds__(kThreads) word_gate_prepare_kernel(const GatePrepare a) {
  const GateShape& s = a.shape;
  const int64_t weights = s.width * a.word_width;
  for (int64_t i = grid_thread() * V; i < 2 * weights; i += grid_threads() * V) {
    store<T>(a.word_weights, i, load<T, V>(i < weights ? a.w_q : a.w_g, i < weights ? i : i - weights));
  }
  copy_real_rows<T, V>(a.words, a.clean_words, s.word_mask, s.batch * s.words, a.word_width);
  if (a.clean_frames)
    copy_real_rows<T, V>(a.frames, a.clean_frames, s.frame_mask, s.batch * s.frames, s.width);
}

// Adds one slab's part of the scores of `count` words, from word `group` on. Lane n keeps word n's.
template <typename T, int V>
VTGFAST_DEVICE void add_scores(const GateInputs& a, const FrameTile& tile, int from, int group, int count,
                               float (&scores)[kFrames]) {
  const GateShape& s = a.shape;
  const Slab<V> slab(from, s.width);
  Floats<V> p[kChunks], term[kFrames][kChunks];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    const Floats<V> b = slab.template read<T>(a.b, 0, c);
    p[c] = slab.template read<T>(a.p, 0, c);
#pragma unroll
    for (int f = 0; f < kFrames; ++f) {
      term[f][c] = slab.template read<float>(a.frame_terms, tile.row(f) * s.width, c);
#pragma unroll
      for (int v = 0; v < V; ++v) term[f][c][v] += b[v];
    }
  }

  const float* word = a.word_terms + (tile.sample * s.words + group) * 2 * s.width;
  Floats<V> query[kChunks];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) query[c] = slab.template read<float>(word, 0, c);
  for (int n = 0; n < count; ++n) {
    if (n + 1 < count) word += 2 * s.width;
    float sum[kFrames] = {};
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (c >= kChunks / 2 && from + Slab<V>::kWidth / 2 >= s.width) break;
#pragma unroll
      for (int v = 0; v < V; ++v) {
#pragma unroll
        for (int f = 0; f < kFrames; ++f) sum[f] += p[c][v] * tanh_for<T>(term[f][c][v] + query[c][v]);
      }
      // The next word's, well ahead of its use.
      if (slab.inside(c)) query[c] = slab.template read<float>(word, 0, c);
    }
#pragma unroll
    for (int f = 0; f < kFrames; ++f) {
      const float total = warp_reduce<Sum>(sum[f]);
      if (lane() == n) scores[f] += total;
    }
  }
}

// The gate's logits in one slab. A lane reads only the attention of words lane, lane + 32, ...
template <typename T, int V>
VTGFAST_DEVICE void mix_values(const GateInputs& a, const float* attention, const FrameTile& tile,
                               const Slab<V>& slab, Floats<V> (&logits)[kFrames][kChunks]) {
  const GateShape& s = a.shape;
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    const Floats<V> bias = a.b_g ? slab.template read<T>(a.b_g, 0, c) : Floats<V>{};
#pragma unroll
    for (int f = 0; f < kFrames; ++f) logits[f][c] = bias;
  }
  for (int group = 0; group < tile.extent; group += kWarp) {
    const int count = least(tile.extent - group, kWarp);
    float mine[kFrames];
#pragma unroll
    for (int f = 0; f < kFrames; ++f) {
      mine[f] = lane() < count ? attention[tile.row(f) * s.words + group + lane()] : 0.0f;
    }
    const float* word = a.word_terms + ((tile.sample * s.words + group) * 2 + 1) * s.width;
#pragma unroll 2
    for (int n = 0; n < count; ++n, word += 2 * s.width) {
      Floats<V> value[kChunks];
#pragma unroll
      for (int c = 0; c < kChunks; ++c) value[c] = slab.template read<float>(word, 0, c);
#pragma unroll
      for (int f = 0; f < kFrames; ++f) {
        const float weight = __shfl_sync(kAllLanes, mine[f], n);
#pragma unroll
        for (int c = 0; c < kChunks; ++c) {
#pragma unroll
          for (int v = 0; v < V; ++v) logits[f][c][v] += weight * value[c][v];
        }
      }
    }
  }
}

// Writes the tile's attention: 0 on padded frames and words.
template <typename T, int V>
VTGFAST_DEVICE void attend(const GateForward& a, const FrameTile& tile) {
  const GateShape& s = a.shape;
  float peak[kFrames], total[kFrames] = {};
#pragma unroll
  for (int f = 0; f < kFrames; ++f) peak[f] = -3.4e38f;  // finite, so that a group of padding gives no NaN
  for (int group = 0; group < tile.extent; group += kWarp) {
    const int count = least(tile.extent - group, kWarp);
    const bool real = lane() < count && is_real(s.word_mask, tile.sample * s.words + group + lane());
    float scores[kFrames] = {};
    for (int from = 0; from < s.width; from += Slab<V>::kWidth) {
      add_scores<T, V>(a, tile, from, group, count, scores);
    }
#pragma unroll
    for (int f = 0; f < kFrames; ++f) {
      const float score = real ? scores[f] : -INFINITY;
      const float raised = fmaxf(peak[f], warp_reduce<Max>(score));
      total[f] = total[f] * __expf(peak[f] - raised) + warp_reduce<Sum>(__expf(score - raised));
      peak[f] = raised;
      if (lane() < count && tile.real[f]) a.attention[tile.row(f) * s.words + group + lane()] = score;
    }
  }
#pragma unroll 1
  for (int n = lane(); n < s.words; n += kWarp) {
#pragma unroll
    for (int f = 0; f < kFrames; ++f) {
      if (!tile.inside(f)) continue;
      float& weight = a.attention[tile.row(f) * s.words + n];
      weight = tile.real[f] && n < tile.extent ? __expf(weight - peak[f]) / total[f] : 0.0f;
    }
  }
}

template <typename T, int V>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 2 : 1)
    word_gate_forward_kernel(const GateForward a) {
  const GateShape& s = a.shape;
  for (int64_t index = grid_warp(); index < s.batch * ceil_div(s.frames, kFrames); index += grid_warps()) {
    const FrameTile tile(s, index);
    attend<T, V>(a, tile);
    for (int from = 0; from < s.width; from += Slab<V>::kWidth) {
      const Slab<V> slab(from, s.width);
      Floats<V> gated[kFrames][kChunks];
      mix_values<T, V>(a, a.attention, tile, slab, gated);
#pragma unroll
      for (int f = 0; f < kFrames; ++f) {
#pragma unroll
        for (int c = 0; c < kChunks; ++c) {
          const Floats<V> frame = slab.template read<T>(a.frames, tile.row(f) * s.width, c);
#pragma unroll
          for (int v = 0; v < V; ++v) gated[f][c][v] = frame[v] * sigmoid(gated[f][c][v]);
          if (!tile.real[f]) gated[f][c] = {};
        }
      }
      // Stores come last, since no load can be moved ahead of one.
#pragma unroll
      for (int f = 0; f < kFrames; ++f) {
#pragma unroll
        for (int c = 0; c < kChunks; ++c) {
          if (tile.inside(f)) slab.template write<T>(a.out, tile.row(f) * s.width, c, gated[f][c]);
        }
      }
    }
  }
}

// Adds one slab's part of d_attention[t, n] = d_logit[t] . value[n], which is kept in d_scores.
template <int V>
VTGFAST_DEVICE void add_d_attention(const GateBackward& a, const FrameTile& tile, const Slab<V>& slab,
                                    bool first_slab, const Floats<V> (&d_logits)[kFrames][kChunks]) {
  const GateShape& s = a.shape;
  for (int group = 0; group < tile.extent; group += kWarp) {
    const int count = least(tile.extent - group, kWarp);
    const float* word = a.word_terms + ((tile.sample * s.words + group) * 2 + 1) * s.width;
    float mine[kFrames] = {};
#pragma unroll 2
    for (int n = 0; n < count; ++n, word += 2 * s.width) {
      float sum[kFrames] = {};
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        const Floats<V> value = slab.template read<float>(word, 0, c);
#pragma unroll
        for (int v = 0; v < V; ++v) {
#pragma unroll
          for (int f = 0; f < kFrames; ++f) sum[f] += d_logits[f][c][v] * value[v];
        }
      }
#pragma unroll
      for (int f = 0; f < kFrames; ++f) {
        const float total = warp_reduce<Sum>(sum[f]);
        if (lane() == n) mine[f] = total;
      }
    }
#pragma unroll
    for (int f = 0; f < kFrames; ++f) {
      if (lane() >= count || !tile.real[f]) continue;
      float& kept = a.d_scores[tile.row(f) * s.words + group + lane()];
      kept = first_slab ? mine[f] : kept + mine[f];
    }
  }
}

// From the upstream gradient back to the scores. Also clears the sums for the next kernel.
template <typename T, int V>
__global__ void __launch_bounds__(kThreads, 2) word_gate_backward_frames_kernel(const GateBackward a) {
  const GateShape& s = a.shape;
  for (int64_t i = grid_thread() * V; i < (2 * s.batch * s.words + 3) * s.width; i += grid_threads() * V) {
    store<float>(a.sums, i, Floats<V>{});
  }
  for (int64_t index = grid_warp(); index < s.batch * ceil_div(s.frames, kFrames); index += grid_warps()) {
    const FrameTile tile(s, index);
    for (int from = 0; from < s.width; from += Slab<V>::kWidth) {
      const Slab<V> slab(from, s.width);
      Floats<V> d_logits[kFrames][kChunks];
      mix_values<T, V>(a, a.attention, tile, slab, d_logits);
#pragma unroll
      for (int f = 0; f < kFrames; ++f) {
        Floats<V> d_frame[kChunks];
#pragma unroll
        for (int c = 0; c < kChunks; ++c) {
          const int64_t row = tile.row(f) * s.width;
          const Floats<V> frame = slab.template read<T>(a.frames, row, c);
          const Floats<V> grad = slab.template read<T>(a.grad, row, c);
          const bool real = tile.real[f] && slab.inside(c);
#pragma unroll
          for (int v = 0; v < V; ++v) {
            const float gate = sigmoid(d_logits[f][c][v]);
            d_frame[c][v] = real ? grad[v] * gate : 0.0f;
            d_logits[f][c][v] = real ? d_frame[c][v] * frame[v] * (1.0f - gate) : 0.0f;
          }
        }
#pragma unroll
        for (int c = 0; c < kChunks; ++c) {
          if (!tile.inside(f)) continue;
          slab.template write<T>(a.d_frames, tile.row(f) * s.width, c, d_frame[c]);
          slab.template write<float>(a.d_logits, tile.row(f) * s.width, c, d_logits[f][c]);
        }
      }
      add_d_attention<V>(a, tile, slab, from == 0, d_logits);
    }

    // d_score = attention (d_attention - attention . d_attention)
#pragma unroll
    for (int f = 0; f < kFrames; ++f) {
      if (!tile.inside(f)) continue;
      const float* attention = a.attention + tile.row(f) * s.words;
      float* d_scores = a.d_scores + tile.row(f) * s.words;
      const int extent = tile.real[f] ? tile.extent : 0;
      float mean = 0.0f;
#pragma unroll 1
      for (int n = lane(); n < extent; n += kWarp) mean += attention[n] * d_scores[n];
      mean = warp_reduce<Sum>(mean);
#pragma unroll 1
      for (int n = lane(); n < s.words; n += kWarp) {
        d_scores[n] = n < extent ? attention[n] * (d_scores[n] - mean) : 0.0f;
      }
    }
  }
}

// From the scores back to the terms, recomputing tanh to save a [B, T, N, D] tensor. A thread has one channel
// of kWarpFrames frames, so its sums over words and over those frames need no other thread.
template <typename T>
__global__ void __launch_bounds__(kGateThreads, sizeof(T) == 2 ? 4 : 3)
    word_gate_backward_channels_kernel(const GateBackward a) {
  constexpr int kPacks = kWarpFrames / 4;
  // The spare pack spreads the transposing stores over the banks.
  __shared__ Floats<4> d_scores[kWordGroup][kBlockFrames / 4 + 1],
      attention[kWordGroup][kBlockFrames / 4 + 1];
  __shared__ float queries[kWordGroup][kWarp];
  __shared__ float word_sums[2 * kWordGroup][kGateWarps][kWarp], vector_sums[3][kGateWarps][kWarp];

  const GateShape& s = a.shape;
  const int64_t strips = ceil_div(s.width, kWarp), tiles = ceil_div(s.frames, kBlockFrames);
  for (int64_t index = blockIdx.x; index < s.batch * tiles * strips; index += gridDim.x) {
    const int64_t sample = index / strips / tiles, block_from = index / strips % tiles * kBlockFrames;
    const bool inside = index % strips * kWarp + lane() < s.width;
    const int d = least(index % strips * kWarp + lane(), s.width - 1);
    const int64_t from = block_from + warp() * kWarpFrames;
    const int frames = least(s.frames - from, kWarpFrames);
    const int64_t first = (sample * s.frames + from) * s.width + d;
    const float b = load_one<T>(a.b, d), p = load_one<T>(a.p, d);

    float term[kWarpFrames], d_logit[kWarpFrames], d_term[kWarpFrames] = {};
#pragma unroll
    for (int f = 0; f < kWarpFrames; ++f) {
      term[f] = (f < frames ? a.frame_terms[first + f * s.width] : 0.0f) + b;
      d_logit[f] = f < frames ? a.d_logits[first + f * s.width] : 0.0f;
    }
    const bool any_real =
        __any_sync(kAllLanes, lane() < frames && is_real(s.frame_mask, sample * s.frames + from + lane()));
    const int extent = word_extent(s, sample);
    float d_p = 0.0f;

    for (int group = 0; group < extent; group += kWordGroup) {
      const int count = least(extent - group, kWordGroup);
      const int64_t word = sample * s.words + group;
#pragma unroll
      for (int pass = 0; pass < kWordGroup * kBlockFrames / kGateThreads; ++pass) {
        const int n = threadIdx.x % kWordGroup, f = (pass * kGateThreads + threadIdx.x) / kWordGroup;
        const bool present = n < count && block_from + f < s.frames;
        const int64_t at = (sample * s.frames + block_from + f) * s.words + group + n;
        d_scores[n][f / 4][f % 4] = present ? a.d_scores[at] : 0.0f;
        attention[n][f / 4][f % 4] = present ? a.attention[at] : 0.0f;
      }
#pragma unroll
      for (int pass = 0; pass < kWordGroup / kGateWarps; ++pass) {
        const int n = pass * kGateWarps + warp();
        queries[n][lane()] = n < count ? a.word_terms[(word + n) * 2 * s.width + d] : 0.0f;
      }
      __syncthreads();  // the group is staged

      for (int n = 0; n < count; ++n) {
        const float query = queries[n][lane()];
        float d_query = 0.0f, d_value = 0.0f;
        if (any_real) {
#pragma unroll
          for (int k = 0; k < kPacks; ++k) {
            const Floats<4> d_score = d_scores[n][warp() * kPacks + k],
                            weight = attention[n][warp() * kPacks + k];
#pragma unroll
            for (int v = 0; v < 4; ++v) {
              const float hidden = tanh_for<T>(term[4 * k + v] + query), slope = 1.0f - hidden * hidden;
              d_p += d_score[v] * hidden;
              d_term[4 * k + v] += d_score[v] * slope;
              d_query += d_score[v] * slope;
              d_value += weight[v] * d_logit[4 * k + v];
            }
          }
        }
        word_sums[2 * n][warp()][lane()] = d_query * p;
        word_sums[2 * n + 1][warp()][lane()] = d_value;
      }
      __syncthreads();  // every warp's sums are in

      for (int j = warp(); j < 2 * count && inside; j += kGateWarps) {
        float sum = 0.0f;
#pragma unroll
        for (int w = 0; w < kGateWarps; ++w) sum += word_sums[j][w][lane()];
        atomicAdd(a.sums + (2 * word + j) * s.width + d, sum);
      }
    }

    float d_b = 0.0f, d_b_g = 0.0f;
#pragma unroll
    for (int f = 0; f < kWarpFrames; ++f) {
      d_b += d_term[f] * p;
      d_b_g += d_logit[f];
      if (f < frames && inside) store_one<T>(a.d_frame_terms, first + f * s.width, d_term[f] * p);
    }
    vector_sums[0][warp()][lane()] = d_b;
    vector_sums[1][warp()][lane()] = d_p;
    vector_sums[2][warp()][lane()] = d_b_g;
    __syncthreads();
    if (warp() < 3 && inside) {
      float sum = 0.0f;
#pragma unroll
      for (int w = 0; w < kGateWarps; ++w) sum += vector_sums[warp()][w][lane()];
      atomicAdd(a.sums + (2 * s.batch * s.words + warp()) * s.width + d, sum);
    }
    __syncthreads();
  }
}

template <typename T, int V>
__global__ void __launch_bounds__(kThreads) word_gate_backward_finish_kernel(const GateBackward a) {
  const int64_t width = a.shape.width, terms = 2 * a.shape.batch * a.shape.words * width;
  for (int64_t i = grid_thread() * V; i < terms + 3 * width; i += grid_threads() * V) {
    const Floats<V> sum = load<float, V>(a.sums, i);
    if (i < terms) {
      store<T>(a.d_word_terms, i, sum);
    } else {
      const int64_t vector = (i - terms) / width;
      store<T>(vector == 0 ? a.d_b : vector == 1 ? a.d_p : a.d_b_g, (i - terms) % width, sum);
    }
  }
}

}  // namespace
}  // namespace vtgfast::cuda

// What the kernels share: vector loads and stores, reductions and grid-stride indices.
//
// In every kernel T is the element type and V the number of neighbouring elements that a thread takes at
// once.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <cstring>

#include "cuda/ops.h"

#define VTGFAST_DEVICE __device__ __forceinline__

namespace vtgfast::cuda {
namespace {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kThreads = 256;  // a block, unless the kernel says otherwise
constexpr int kWide = 8;       // V, where pointers and widths allow

__host__ VTGFAST_DEVICE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
__host__ VTGFAST_DEVICE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Whole warps, enough to give each thread `each` of `items`.
inline int threads_for(int64_t items, int each, int most) {
  return static_cast<int>(least(ceil_div(items, each * kWarp) * kWarp, most));
}

VTGFAST_DEVICE int lane() { return threadIdx.x % kWarp; }
VTGFAST_DEVICE int warp() { return threadIdx.x / kWarp; }
VTGFAST_DEVICE int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
VTGFAST_DEVICE int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }
VTGFAST_DEVICE int64_t grid_warp() { return grid_thread() / kWarp; }
VTGFAST_DEVICE int64_t grid_warps() { return grid_threads() / kWarp; }
VTGFAST_DEVICE bool is_real(const bool* mask, int64_t at) { return !mask || mask[at]; }

template <typename T, int V>
struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Pack {
  T at[V];
  VTGFAST_DEVICE T& operator[](int i) { return at[i]; }
  VTGFAST_DEVICE const T& operator[](int i) const { return at[i]; }
};

template <int V>
using Floats = Pack<float, V>;

// Zeros if not `wanted`. Only the access is conditional, so it is predicated and several can be in flight.
template <typename T, int V>
VTGFAST_DEVICE Floats<V> load_if(bool wanted, const void* base, int64_t at) {
  Pack<uint32_t, (sizeof(T) * V + 3) / 4> words = {};
  Pack<T, V> raw = {};
  if constexpr (sizeof(raw) == sizeof(words)) {
    if (wanted) words = *reinterpret_cast<const decltype(words)*>(static_cast<const T*>(base) + at);
    memcpy(static_cast<void*>(&raw), &words, sizeof raw);
  } else {
    if (wanted) raw[0] = static_cast<const T*>(base)[at];
  }
  Floats<V> values;
#pragma unroll
  for (int v = 0; v < V; ++v) values[v] = static_cast<float>(raw[v]);
  return values;
}

template <typename T, int V>
VTGFAST_DEVICE Floats<V> load(const void* base, int64_t at) {
  return load_if<T, V>(true, base, at);
}

template <typename T, int V>
VTGFAST_DEVICE void store(void* base, int64_t at, const Floats<V>& values) {
  Pack<T, V> raw;
#pragma unroll
  for (int v = 0; v < V; ++v) raw[v] = static_cast<T>(values[v]);
  *reinterpret_cast<Pack<T, V>*>(static_cast<T*>(base) + at) = raw;
}

template <typename T>
VTGFAST_DEVICE float load_one(const void* base, int64_t at) {
  return load<T, 1>(base, at)[0];
}

template <typename T>
VTGFAST_DEVICE void store_one(void* base, int64_t at, float value) {
  store<T, 1>(base, at, {{value}});
}

template <int V>
VTGFAST_DEVICE void add_atomically(float* sums, const Floats<V>& values) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
  if constexpr (V % 4 == 0) {
#pragma unroll
    for (int v = 0; v < V; v += 4) {
      atomicAdd(reinterpret_cast<float4*>(sums + v),
                make_float4(values[v], values[v + 1], values[v + 2], values[v + 3]));
    }
  } else
#endif
  {
#pragma unroll
    for (int v = 0; v < V; ++v) atomicAdd(sums + v, values[v]);
  }
}

// The whole grid copies [rows, width], with zeros for masked rows.
template <typename T, int V>
VTGFAST_DEVICE void copy_real_rows(const void* from, void* to, const bool* mask, int64_t rows,
                                   int64_t width) {
  for (int64_t i = grid_thread() * V; i < rows * width; i += grid_threads() * V) {
    store<T>(to, i, load_if<T, V>(is_real(mask, i / width), from, i));
  }
}

struct Sum {
  template <typename Value>
  VTGFAST_DEVICE Value operator()(Value a, Value b) const {
    return a + b;
  }
};

// On floats, Max and Min pass over NaN.
struct Max {
  VTGFAST_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  VTGFAST_DEVICE int64_t operator()(int64_t a, int64_t b) const { return a > b ? a : b; }
};

struct Min {
  VTGFAST_DEVICE float operator()(float a, float b) const { return fminf(a, b); }
  VTGFAST_DEVICE int64_t operator()(int64_t a, int64_t b) const { return least(a, b); }
};

// Every lane gets the same bits.
template <typename Op, typename Value>
VTGFAST_DEVICE Value warp_reduce(Value value) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2)
    value = Op{}(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// Every thread of the block must call it, and gets the same bits.
template <typename Op, typename Value>
VTGFAST_DEVICE Value block_reduce(Value value) {
  __shared__ Value by_warp[kWarp];
  value = warp_reduce<Op>(value);
  if (blockDim.x == kWarp) return value;
  if (lane() == 0) by_warp[warp()] = value;
  __syncthreads();
  value = by_warp[0];
#pragma unroll 4
  for (unsigned w = 1; w < blockDim.x / kWarp; ++w) value = Op{}(value, by_warp[w]);
  __syncthreads();  // the next call writes by_warp again
  return value;
}

}  // namespace
}  // namespace vtgfast::cuda

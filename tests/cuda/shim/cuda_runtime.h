// As much of CUDA as the kernels use, for a C++ compiler. threads.cpp runs the threads.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

// Returns null, or what went wrong.
const char* run(unsigned blocks, unsigned threads, void (*body)(void*), void* closure);
void sync_block();
// Waits for the warp, then returns what lane `source` passed. It does not order memory.
uint64_t exchange(uint64_t bits, unsigned source);

inline unsigned lane() { return threadIdx.x % 32; }

template <typename Value>
Value shuffle(Value value, unsigned source) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = exchange(bits, source);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace shim

inline void __syncthreads() { shim::sync_block(); }

template <typename Value>
Value __shfl_sync(unsigned, Value value, int source) {
  return shim::shuffle(value, source % 32);
}

template <typename Value>
Value __shfl_xor_sync(unsigned, Value value, int bits) {
  return shim::shuffle(value, shim::lane() ^ bits);
}

template <typename Value>
Value __shfl_up_sync(unsigned, Value value, unsigned distance) {
  return shim::shuffle(value, shim::lane() < distance ? shim::lane() : shim::lane() - distance);
}

inline int __any_sync(unsigned mask, int flag) {
  for (int bits = 1; bits < 32; bits *= 2) flag |= __shfl_xor_sync(mask, flag, bits);
  return flag != 0;
}

template <typename Value>
Value atomicAdd(Value* address, Value value) {
  Value old, sum;
  __atomic_load(address, &old, __ATOMIC_RELAXED);
  sum = old + value;  // no other thread runs in between
  __atomic_store(address, &sum, __ATOMIC_RELAXED);
  return old;
}

#define __expf expf
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }

using cudaError_t = const char*;
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = nullptr;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t status) { return status; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

template <typename Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Args), const Args& args) {
  auto call = [&] { kernel(args); };
  return shim::run(
      config->gridDim.x, config->blockDim.x,
      [](void* closure) { (*static_cast<decltype(call)*>(closure))(); }, &call);
}

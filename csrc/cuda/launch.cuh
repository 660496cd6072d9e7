// Turns a launch's dtype and alignment into template arguments, starts the kernel and checks the start.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/ops.h"

// Every kernel strides over its work by the size of the grid, so any cap is correct.
#ifndef VTGFAST_MOST_BLOCKS
#define VTGFAST_MOST_BLOCKS (1 << 20)
#endif

namespace vtgfast::cuda {

inline void check(const char* kernel, cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so not again by a later launch
  throw std::runtime_error(std::string(kernel) + " could not be launched: " + cudaGetErrorString(status));
}

template <typename Args>
void launch(const char* name, void (*kernel)(Args), int64_t blocks, int threads, const Launch& on,
            const Args& args) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(std::clamp<int64_t>(blocks, 1, VTGFAST_MOST_BLOCKS)));
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(on.stream);

  int previous = 0;
  check(name, cudaGetDevice(&previous));
  if (previous != on.device) check(name, cudaSetDevice(on.device));
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, args);
  if (previous != on.device) check(name, cudaSetDevice(previous));
  check(name, status);
}

template <typename Body>
void with_element(const Launch& on, Body body) {
  if (on.element == Element::kFloat32) return body(float{});
  if (on.element == Element::kFloat16) return body(__half{});
  body(__nv_bfloat16{});
}

template <int kWide, typename Body>
void with_types(const Launch& on, int64_t width, Body body) {
  with_element(on, [&](auto element) {
    if (on.aligned && width % kWide == 0) return body(element, std::integral_constant<int, kWide>{});
    body(element, std::integral_constant<int, 1>{});
  });
}

}  // namespace vtgfast::cuda

// Launches kernel<T, V>, where V is `wide` if that divides `width` and the pointers are aligned, else 1.
#define VTGFAST_LAUNCH(kernel, wide, width, blocks, threads, on, args)                             \
  with_types<wide>(on, width, [&](auto element, auto lanes) {                                      \
    launch(#kernel, kernel<decltype(element), decltype(lanes)::value>, blocks, threads, on, args); \
  })

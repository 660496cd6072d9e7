#include "cuda/conv_pyramid.cuh"
#include "cuda/launch.cuh"

namespace vtgfast::cuda {
namespace {

int64_t packing_blocks(const PyramidShape& s) {
  return ceil_div(parameter_elements(s) + s.batch * s.frames * s.width, kThreads * kWide);
}

int64_t level_rows(const PyramidRound& a) { return a.shape.batch * (a.shape.frames >> (a.round + 1)); }

}  // namespace

void conv_pyramid_prepare(const Launch& on, const PyramidPrepare& a) {
  VTGFAST_LAUNCH(conv_pyramid_prepare_kernel, kWide, a.shape.width, packing_blocks(a.shape), kThreads, on, a);
}

void conv_pyramid_forward(const Launch& on, const PyramidForward& a) {
  const int64_t blocks = ceil_div(a.levels * level_rows(a), kNormWarps);
  VTGFAST_LAUNCH(conv_pyramid_forward_kernel, kWide, a.shape.width, blocks, kNormThreads, on, a);
}

void conv_pyramid_backward(const Launch& on, const PyramidBackward& a) {
  const int64_t blocks = a.levels * ceil_div(level_rows(a), kBlockRows);
  VTGFAST_LAUNCH(conv_pyramid_backward_kernel, kWide, a.shape.width, blocks, kNormThreads, on, a);
}

void conv_pyramid_finish(const Launch& on, const PyramidFinish& a) {
  VTGFAST_LAUNCH(conv_pyramid_finish_kernel, kWide, a.shape.width, packing_blocks(a.shape), kThreads, on, a);
}

}  // namespace vtgfast::cuda

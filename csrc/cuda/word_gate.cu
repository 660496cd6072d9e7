#include "cuda/launch.cuh"
#include "cuda/word_gate.cuh"

namespace vtgfast::cuda {
namespace {

int64_t frame_blocks(const GateShape& s) {
  return ceil_div(s.batch * ceil_div(s.frames, kFrames), kThreads / kWarp);
}

}  // namespace

void word_gate_prepare(const Launch& on, const GatePrepare& a) {
  const GateShape& s = a.shape;
  const int64_t elements = std::max(std::max(2 * s.width, s.batch * s.words) * a.word_width,
                                    a.clean_frames ? s.batch * s.frames * s.width : 0);
  const int64_t blocks = ceil_div(elements, kThreads * kWide);
  VTGFAST_LAUNCH(word_gate_prepare_kernel, kWide, s.width | a.word_width, blocks, kThreads, on, a);
}

void word_gate_forward(const Launch& on, const GateForward& a) {
  VTGFAST_LAUNCH(word_gate_forward_kernel, kGateWide, a.shape.width, frame_blocks(a.shape), kThreads, on, a);
}

void word_gate_backward(const Launch& on, const GateBackward& a) {
  const GateShape& s = a.shape;
  VTGFAST_LAUNCH(word_gate_backward_frames_kernel, kGateWide, s.width, frame_blocks(s), kThreads, on, a);
  with_element(on, [&](auto element) {
    const int64_t blocks = s.batch * ceil_div(s.frames, kBlockFrames) * ceil_div(s.width, kWarp);
    launch("word_gate_backward_channels_kernel", word_gate_backward_channels_kernel<decltype(element)>,
           blocks, kGateThreads, on, a);
  });
  const int64_t blocks = ceil_div((2 * s.batch * s.words + 3) * s.width, kThreads * kWide);
  VTGFAST_LAUNCH(word_gate_backward_finish_kernel, kWide, s.width, blocks, kThreads, on, a);
}

}  // namespace vtgfast::cuda

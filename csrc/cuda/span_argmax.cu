#include "cuda/launch.cuh"
#include "cuda/span_argmax.cuh"

namespace vtgfast::cuda {

void span_argmax(const Launch& on, const SpanArgmax& a) {
  const int threads = threads_for(a.frames, kSpanItems, kSpanThreads);
  VTGFAST_LAUNCH(span_argmax_kernel, kSpanItems, a.frames, a.batch, threads, on, a);
}

}  // namespace vtgfast::cuda

#include "cpu/threads.h"

#include <atomic>
#include <exception>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#ifdef _OPENMP
#include <omp.h>
#endif

namespace vtgfast::cpu {
namespace {

#ifndef _OPENMP
int omp_get_thread_num() { return 0; }
int omp_get_num_threads() { return 1; }
#endif

// The threads belong to PyTorch too, so their floating-point mode is put back.
class SubnormalMode {
 public:
#ifdef __SSE__
  explicit SubnormalMode(Subnormals subnormals) : previous_(_mm_getcsr()) {
    constexpr unsigned kFlushInputsAndResults = 0x8040;
    if (subnormals == Subnormals::kFlush) _mm_setcsr(previous_ | kFlushInputsAndResults);
  }
  ~SubnormalMode() { _mm_setcsr(previous_); }

 private:
  unsigned previous_;
#else
  explicit SubnormalMode(Subnormals) {}
#endif
};

}  // namespace

void run_tasks(int threads, int64_t count, Subnormals subnormals, void (*run)(const void*, int64_t),
               const void* context) {
  if (threads <= 1 || count <= 1) {
    const SubnormalMode mode(subnormals);
    for (int64_t task = 0; task < count; ++task) run(context, task);
    return;
  }

  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  // The whole team, even for few tasks: libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(threads)
  {
    const SubnormalMode mode(subnormals);
    try {
      // A thread's first task is always the same, so that a short job finds its weights in that core's cache.
      for (int64_t task = omp_get_thread_num(); task < count && !failed;
           task = omp_get_num_threads() + next++)
        run(context, task);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace vtgfast::cpu

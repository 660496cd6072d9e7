// Runs each CUDA thread of a block as a fibre, switching at barriers and shuffles.
//
// The thread sanitizer is told that fibres are threads, and that only __syncthreads and a block's start and
// end order their memory. This file itself is compiled without sanitizers.
#include <cuda_runtime.h>
#include <sys/mman.h>
#include <ucontext.h>

dim3 threadIdx, blockIdx, blockDim, gridDim;

extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fibre, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}

namespace shim {
namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kWithoutOrdering = 1;
constexpr size_t kStackBytes = 256 << 10;

enum class State { kAtShuffle, kAtBarrier, kDone };

struct Fibre {
  void* jump[5];  // for __builtin_setjmp, which makes no system call, unlike swapcontext
  void* sanitizer;
  bool started;
  State state;
  unsigned barriers, source;
  uint64_t sent, received;
};

Fibre scheduler, fibres[kMostThreads];
void (*kernel)(void*);
void* kernel_closure;
// Addresses that stand for events. Barriers alternate, so that a thread cannot acquire from a later one.
char block_start, block_end, barrier[2];
bool deadlocked;

void acquire(char& event) {
  if (__tsan_acquire) __tsan_acquire(&event);
}

void release(char& event) {
  if (__tsan_release) __tsan_release(&event);
}

void fibre_main();

[[gnu::noinline]] void enter(Fibre& to) {
  if (to.started) {
    if (to.sanitizer) __tsan_switch_to_fiber(to.sanitizer, kWithoutOrdering);
    __builtin_longjmp(to.jump, 1);
  }
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fibre_main, 0);
  to.started = true;
  if (__tsan_create_fiber) __tsan_switch_to_fiber(to.sanitizer = __tsan_create_fiber(0), kWithoutOrdering);
  setcontext(&context);
}

[[gnu::noinline]] void transfer(Fibre& from, Fibre& to) {
  if (!__builtin_setjmp(from.jump)) enter(to);
}

void wait(State state) {
  fibres[threadIdx.x].state = state;
  transfer(fibres[threadIdx.x], scheduler);
}

void fibre_main() {
  for (;;) {
    acquire(block_start);
    kernel(kernel_closure);
    release(block_end);
    wait(State::kDone);
  }
}

// Runs a warp until it ends or reaches a barrier. False if its lanes part ways.
bool advance_warp(unsigned first) {
  Fibre* lanes = fibres + first;
  for (;;) {
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      threadIdx.x = first + lane;
      transfer(scheduler, lanes[lane]);
      if (lanes[lane].state != lanes[0].state) return false;
    }
    if (lanes[0].state != State::kAtShuffle) return true;
    for (unsigned lane = 0; lane < kWarp; ++lane) lanes[lane].received = lanes[lanes[lane].source].sent;
  }
}

bool run_block() {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibres[thread].barriers = 0;
  release(block_start);
  do {
    for (unsigned first = 0; first < blockDim.x; first += kWarp) {
      if (!advance_warp(first) || fibres[first].state != fibres[0].state) return false;
    }
  } while (fibres[0].state != State::kDone);
  acquire(block_end);
  return true;
}

}  // namespace

const char* run(unsigned blocks, unsigned threads, void (*body)(void*), void* closure) {
  if (blocks == 0 || threads == 0 || threads > kMostThreads || threads % kWarp)
    return "invalid configuration";
  scheduler.started = true;
  if (__tsan_get_current_fiber) scheduler.sanitizer = __tsan_get_current_fiber();
  kernel = body, kernel_closure = closure;
  gridDim = blocks, blockDim = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks && !deadlocked; ++blockIdx.x) deadlocked = !run_block();
  return deadlocked ? "some threads missed a barrier or a shuffle" : nullptr;
}

void sync_block() {
  char& event = barrier[fibres[threadIdx.x].barriers++ % 2];
  release(event);
  wait(State::kAtBarrier);
  acquire(event);
}

uint64_t exchange(uint64_t bits, unsigned source) {
  Fibre& self = fibres[threadIdx.x];
  self.sent = bits, self.source = source;
  wait(State::kAtShuffle);
  return self.received;
}

}  // namespace shim

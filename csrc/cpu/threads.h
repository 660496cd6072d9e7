// Parallel loops on OpenMP, whose pool PyTorch shares.
#pragma once

#include <cstdint>

namespace vtgfast::cpu {

// Subnormal numbers cost some CPUs a hundred cycles each, and fading gradients are full of them.
enum class Subnormals { kFlush, kKeep };

void run_tasks(int threads, int64_t count, Subnormals subnormals, void (*run)(const void*, int64_t),
               const void* context);

// Calls `body(task)` for each task in [0, count), and passes on the first exception. Free threads take the
// next task, so results repeat only if they do not depend on which thread ran what.
template <typename Body>
void parallel_for(int threads, int64_t count, const Body& body, Subnormals subnormals = Subnormals::kFlush) {
  const auto run = [](const void* context, int64_t task) { (*static_cast<const Body*>(context))(task); };
  run_tasks(threads, count, subnormals, run, &body);
}

// `threads`, or 1 if a job of this many multiply-adds would be over before the others woke.
inline int threads_for(int64_t multiply_adds, int threads) { return multiply_adds < 400'000 ? 1 : threads; }

constexpr int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// One of `parts` nearly equal pieces of [0, count), cut at multiples of `unit`. It may be empty.
inline Range share(int64_t count, int64_t parts, int64_t part, int64_t unit = 1) {
  const auto cut = [&](int64_t index) {
    const int64_t place = divide_up(count, unit) * index / parts * unit;
    return place < count ? place : count;
  };
  return {cut(part), cut(part + 1)};
}

}  // namespace vtgfast::cpu

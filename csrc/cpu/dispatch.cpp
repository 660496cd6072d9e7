#include "cpu/dispatch.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <stdexcept>
#include <string>

namespace vtgfast::cpu {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found = {{kNames[0], &baseline::kKernels}};
#ifdef VTGFAST_X86
  // These also check that the operating system saves the wider registers.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back({kNames[1], &avx2::kKernels});
#ifndef VTGFAST_EMULATE_AVX512
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl")) {
    return found;
  }
#endif
  found.push_back({kNames[2], &avx512::kKernels});
#endif
  return found;
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> found = detect();
  return found;
}

const InstructionSet& instruction_set() {
  const std::vector<InstructionSet>& available = instruction_sets();
  const char* cap = std::getenv("VTGFAST_ISA");
  if (!cap || !*cap) return available.back();
  for (size_t level = 0; level < std::size(kNames); ++level) {
    if (std::strcmp(cap, kNames[level]) == 0) return available[std::min(level, available.size() - 1)];
  }
  throw std::invalid_argument("VTGFAST_ISA: '" + std::string(cap) +
                              "' is not an instruction set; choose from baseline, avx2, avx512");
}

}  // namespace vtgfast::cpu

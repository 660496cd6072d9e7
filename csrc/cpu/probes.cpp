// The shared parts by themselves, so that tests and benchmarks can reach them.
#include "cpu/gemm.h"
#include "cpu/table.h"
#include "cpu/vector_math.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

void dense_product(const DenseProduct& product, int threads) {
  const auto [rows, columns, depth, a, b, bias, a_transposed, b_transposed, accumulate, out] = product;
  gemm({rows, columns, depth}, a_transposed ? transposed({a, rows}) : plain({a, depth}),
       b_transposed ? transposed({b, depth}) : plain({b, columns}),
       accumulate ? add_into({out, columns}) : write_into({out, columns}, bias), threads);
}

#ifndef VTGFAST_BFLOAT16
void apply_math(MathFunction function, const float* x, float* y, int64_t count) {
  for_each_vector(count, [&](int64_t i, int lanes) {
    const Vec value = load(x + i, lanes);
    if (function == MathFunction::kExp) store(y + i, exp(value), lanes);
    if (function == MathFunction::kSigmoid) store(y + i, sigmoid(value), lanes);
    if (function == MathFunction::kTanh) store(y + i, tanh(value), lanes);
  });
}

double multiply_add_burst(int64_t rounds, int threads) {
  // Enough independent chains to hide the latency on every unit, and few enough to stay in registers.
  constexpr int kChains = 12;
  parallel_for(threads, threads, [rounds](int64_t) {
    volatile float opaque = 0.5f;
    const Vec half = broadcast(opaque);
    Vec chains[kChains];
    for (Vec& chain : chains) chain = broadcast(opaque);
    for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
      for (Vec& chain : chains) chain = chain * half + half;
    }
    for (const Vec& chain : chains) opaque = sum_of(chain);
  });
  return 2.0 * kLanes * kChains * static_cast<double>(rounds) * threads;
}
#endif

}  // namespace vtgfast::cpu::VTGFAST_TARGET

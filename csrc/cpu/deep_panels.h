// A matrix packed once for many products, in blocks of its depth that each fit the cache.
#pragma once

#include "cpu/gemm.h"
#include "cpu/scratch.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

class DeepPanels {
 public:
  // Every block but the last is `block_depth` deep.
  DeepPanels(Operand source, int64_t depth, int64_t columns, int64_t block_depth, int threads)
      : depth_(depth), columns_(columns), block_depth_(block_depth), packed_(Panels::floats(depth, columns)) {
    threads = threads_for(depth * columns * kPackingInRows, threads);
    parallel_for(threads, divide_up(depth, block_depth), [&](int64_t task) {
      block_at(task * block_depth).pack(source.from(task * block_depth, 0));
    });
  }

  Panels block_at(int64_t first) const {
    return {packed_.data() + Panels::floats(first, columns_), std::min(block_depth_, depth_ - first),
            columns_};
  }

  // A few rows times the whole matrix, on this thread.
  void multiply_into(ConstRows a, int64_t rows, const Destination& out) const {
    for (int64_t first = 0; first < depth_; first += block_depth_) {
      VTGFAST_TARGET::multiply_into(a.from(0, first), rows, block_at(first),
                                    first ? add_into(out.rows) : out);
    }
  }

 private:
  int64_t depth_, columns_, block_depth_;
  Scratch packed_;
};

}  // namespace vtgfast::cpu::VTGFAST_TARGET

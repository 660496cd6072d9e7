// What an op makes of its weights alone, which a frozen module keeps from one call to the next.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace vtgfast::cpu {

struct Prepared {
  std::shared_ptr<const void> value;
  const void* type = nullptr;
  std::vector<int64_t> sizes;
};

// `Weights(op, threads)`; or the one in `op.prepared`, if that is of this type and these `sizes`.
template <typename Weights, typename Op>
std::shared_ptr<const Weights> prepare(const Op& op, std::vector<int64_t> sizes, int threads) {
  static char type;  // has another address for each op and instruction set
  if (op.prepared && op.prepared->type == &type && op.prepared->sizes == sizes) {
    return std::static_pointer_cast<const Weights>(op.prepared->value);
  }
  const auto made = std::make_shared<const Weights>(op, threads);
  if (op.prepared) *op.prepared = {made, &type, std::move(sizes)};
  return made;
}

}  // namespace vtgfast::cpu

// What codebook_assign and soft_assign share: the projected codes, and the way back through the projector.
#pragma once

#include "cpu/gemm.h"
#include "cpu/table.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

// Codes laid out for finding each one's nearness to a frame: frame . code - |code|^2 / 2. That is minus half
// their squared distance, but for a term that every code shares.
class PackedCodes {
 public:
  PackedCodes(const Codebook& op, const float* codes, int threads);

  const Panels& panels() const { return panels_; }
  // |code|^2 / 2, filled up to a whole panel with infinity.
  const float* half_norms() const { return half_norms_.data(); }

 private:
  Scratch packed_, half_norms_;
  Panels panels_;
};

// linear(codebook, weight, bias), [K, D], rounded as an element is. Equal rows of the codebook give equal
// bits. They are written to `op.codes`, if that is there.
struct ProjectedCodes {
  ProjectedCodes(const Codebook& op, int threads);

  Scratch unsaved;
  ConstRows rows;
  PackedCodes packed;
};

// Writes the parameters' gradients from those of `count` codes: the ones listed in `used`, or all if it is
// null. The other codes have none, so they cost nothing.
void project_back(const Codebook& op, const float* grad_codes, const int64_t* used, int64_t count,
                  const CodebookGradients& grads, int threads);

}  // namespace vtgfast::cpu::VTGFAST_TARGET

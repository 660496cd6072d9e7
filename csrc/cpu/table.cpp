#include "cpu/table.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

extern const Kernels kKernels = {
    word_gate_forward,
    word_gate_backward,
    bilstm_forward,
    bilstm_backward,
    span_argmax,
    span_topk,
    temporal_nms,
    codebook_assign_forward,
    codebook_assign_backward,
    soft_assign_forward,
    soft_assign_backward,
    conv_pyramid_forward,
    conv_pyramid_backward,
    normed_linear_forward,
    normed_linear_backward,
    dense_product,
    apply_math,
    multiply_add_burst,
};

}  // namespace vtgfast::cpu::VTGFAST_TARGET

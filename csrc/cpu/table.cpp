#include "cpu/table.h"

namespace vtgfast::cpu::VTGFAST_TARGET {

extern const Kernels kKernels = {
    word_gate_forward, word_gate_backward, bilstm_forward, bilstm_backward,    span_argmax,
    span_topk,         dense_product,      apply_math,     multiply_add_burst,
};

}  // namespace vtgfast::cpu::VTGFAST_TARGET

#include <pybind11/pybind11.h>

#include "bindings/cpu.h"

#ifdef VTGFAST_WITH_CUDA
#include "bindings/cuda.h"
#endif

PYBIND11_MODULE(_C, module) {
  module.doc() = "vtgfast's kernels. Tensors come as DLPack capsules, and the caller allocates the outputs.";
  vtgfast::bind_cpu(module.def_submodule("cpu"));
#ifdef VTGFAST_WITH_CUDA
  vtgfast::bind_cuda(module.def_submodule("cuda"));
#endif
}

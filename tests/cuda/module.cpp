// vtgfast._C with the CUDA back end alone.
#include "bindings/cuda.h"

PYBIND11_MODULE(_C, module) { vtgfast::bind_cuda(module.def_submodule("cuda")); }

#pragma once

#include <pybind11/pybind11.h>

namespace vtgfast {

// Adds the CUDA back end's launches to `module`. Needs no driver until one is called.
void bind_cuda(pybind11::module_ module);

}  // namespace vtgfast

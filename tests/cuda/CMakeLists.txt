# The real cuda.cmake, without the time that the CPU kernels take to compile.
cmake_minimum_required(VERSION 3.24)
project(vtgfast_cuda_alone LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_C NO_EXTRAS module.cpp)
set_target_properties(_C PROPERTIES SUFFIX ".so")
target_include_directories(_C PRIVATE ../../csrc)
include(../../csrc/cuda/cuda.cmake)

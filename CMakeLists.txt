cmake_minimum_required(VERSION 3.24)
project(vtgfast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_C NO_EXTRAS csrc/bindings/module.cpp)
set_target_properties(_C PROPERTIES SUFFIX ".so")
target_include_directories(_C PRIVATE csrc)
target_compile_options(_C PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-O1>")

include(csrc/cpu/cpu.cmake)
include(csrc/cuda/cuda.cmake)

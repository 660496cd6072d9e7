# Adds the CUDA back end to the target _C where nvcc is found.
#
# The environment variable VTGFAST_CUDA_ARCHS lists compute capabilities, as in "80;90", or is "none".
# By default the build is for the local GPU, or else for sm_75. The newest one also gets PTX.

set(cuda_archs "$ENV{VTGFAST_CUDA_ARCHS}")
if(cuda_archs STREQUAL "none")
  return()
endif()

find_program(VTGFAST_NVCC NAMES $ENV{CUDACXX} nvcc
             HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT VTGFAST_NVCC)
  if(cuda_archs)
    message(FATAL_ERROR "VTGFAST_CUDA_ARCHS is ${cuda_archs}, but nvcc was not found; set CUDA_HOME")
  endif()
  message(STATUS "nvcc was not found: building without the cuda back end")
  return()
endif()
# nvcc looks for its headers beside the path that it is run by, so follow links.
file(REAL_PATH "${VTGFAST_NVCC}" nvcc)

if(NOT cuda_archs)
  set(cuda_archs 75)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE local_gpus ERROR_QUIET)
  execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE known_archs ERROR_QUIET)
  if(local_gpus MATCHES "^([0-9]+)\\.([0-9])")
    set(local_arch "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
    if(local_arch GREATER 75 AND known_archs MATCHES "sm_${local_arch}")
      set(cuda_archs ${local_arch})
    endif()
  endif()

  # Nobody asked for CUDA, so an nvcc that cannot do the job must not break the install.
  set(probe "${CMAKE_BINARY_DIR}/nvcc_probe.cu")
  file(WRITE "${probe}" "#include <cuda_bf16.h>\n__global__ void probe(const __grid_constant__ int) {}\n"
                        "void run() { cudaLaunchKernelEx(nullptr, probe, 0); }\n")
  execute_process(COMMAND "${nvcc}" -std=c++17 -arch=sm_${cuda_archs} -c "${probe}" -o "${probe}.o"
                  RESULT_VARIABLE probe_failed ERROR_VARIABLE probe_errors)
  if(probe_failed)
    message(WARNING "${nvcc} does not work: building without the cuda back end\n${probe_errors}")
    return()
  endif()
endif()

foreach(arch IN LISTS cuda_archs)
  if(NOT arch MATCHES "^[0-9]+$" OR arch LESS 75)
    message(FATAL_ERROR "VTGFAST_CUDA_ARCHS must be none, or numbers from 75 up such as 80;90, not ${arch}")
  endif()
endforeach()
list(SORT cuda_archs COMPARE NATURAL)
list(JOIN cuda_archs "," listed_archs)
list(POP_BACK cuda_archs newest_arch)
list(TRANSFORM cuda_archs APPEND "-real")
set(CMAKE_CUDA_ARCHITECTURES ${cuda_archs} ${newest_arch})
set(CMAKE_CUDA_COMPILER "${nvcc}")
enable_language(CUDA)

target_sources(_C PRIVATE "${CMAKE_CURRENT_LIST_DIR}/../bindings/cuda.cpp")
foreach(op codebook_assign conv_pyramid soft_assign span_argmax word_gate)
  target_sources(_C PRIVATE "${CMAKE_CURRENT_LIST_DIR}/${op}.cu")
endforeach()
target_compile_definitions(_C PRIVATE VTGFAST_WITH_CUDA)
# The module reports these, so that Python can tell whether it runs on a card and its driver.
string(REGEX REPLACE "^([0-9]+)\\.([0-9]+).*" "\\1,\\2" toolkit "${CMAKE_CUDA_COMPILER_VERSION}")
set_property(SOURCE "${CMAKE_CURRENT_LIST_DIR}/../bindings/cuda.cpp" APPEND PROPERTY COMPILE_DEFINITIONS
             "VTGFAST_ARCHITECTURES=${listed_archs}" "VTGFAST_TOOLKIT=${toolkit}")
set_target_properties(_C PROPERTIES
  CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}"
  CUDA_RUNTIME_LIBRARY Static
  CUDA_STANDARD 17
  CUDA_VISIBILITY_PRESET hidden)
message(STATUS "Building the cuda back end for ${CMAKE_CUDA_ARCHITECTURES}")

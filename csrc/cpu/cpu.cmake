# Adds the CPU kernels to the target _C: one copy of each source for every instruction set.

option(VTGFAST_EMULATE_AVX512 "Compile the 16-lane kernels for AVX2, to test them on a machine without AVX-512" OFF)

target_sources(_C PRIVATE csrc/bindings/cpu.cpp csrc/cpu/dispatch.cpp csrc/cpu/scratch.cpp csrc/cpu/threads.cpp)

set(note "${CMAKE_BINARY_DIR}/build_note.txt")  # setup.py installs it, and the first use shows it
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)
  file(REMOVE "${note}")
else()
  set(lack "OpenMP was not found, so the CPU kernels run on one thread")
  message(WARNING "${lack}")
  file(WRITE "${note}" "${lack}")
endif()

function(add_instruction_set name lanes)
  set(sources bilstm codebook_assign codes conv_pyramid gemm normed_linear probes soft_assign
              span_argmax span_topk table temporal_nms word_gate)
  list(TRANSFORM sources REPLACE ".+" "csrc/cpu/\\0.cpp")
  add_library(${name} OBJECT ${sources})
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE VTGFAST_TARGET=${name} VTGFAST_LANES=${lanes})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=fast ${ARGN})
  target_sources(_C PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# The order matters. Our own code has a namespace for each set, but the standard library's templates do not,
# and the linker keeps the first copy of each. Slowest first, that copy runs wherever any of its callers can.
add_instruction_set(baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set_property(SOURCE csrc/cpu/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS VTGFAST_X86)
  # Haswell's tuning, since older GCCs' generic one splits unaligned 32-byte loads in two.
  add_instruction_set(avx2 8 -mavx2 -mfma -mtune=haswell)
  if(VTGFAST_EMULATE_AVX512)
    set_property(SOURCE csrc/cpu/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS VTGFAST_EMULATE_AVX512)
    add_instruction_set(avx512 16 -mavx2 -mfma)
  else()
    add_instruction_set(avx512 16 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mprefer-vector-width=512)
  endif()
endif()

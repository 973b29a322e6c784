cmake_minimum_required(VERSION 3.18)
project(bitlean LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

option(BITLEAN_EMULATE_AVX512 "For tests: build the AVX-512 kernels on SIMDe, to run anywhere" OFF)

include_directories(csrc)
# Without fused multiply-adds, every instruction set and the reference give the same bits.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)

add_library(bitlean MODULE csrc/dispatch.cpp csrc/optimizer_tasks.cpp)
set_target_properties(bitlean PROPERTIES PREFIX "lib" SUFFIX ".so")

# Compiles the one kernel source for an instruction set; the other arguments are compiler flags.
function(add_instruction_set isa)
  add_library(kernels_${isa} OBJECT csrc/kernels/kernels.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE
    BITLEAN_ISA=${isa} BITLEAN_SIMD_HEADER="simd/${isa}.h")
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_link_libraries(bitlean PRIVATE kernels_${isa})
endfunction()

add_instruction_set(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(bitlean PRIVATE BITLEAN_X86)
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${avx2_flags})
  if(BITLEAN_EMULATE_AVX512)
    target_compile_definitions(bitlean PRIVATE BITLEAN_EMULATE_AVX512)
    add_instruction_set(avx512 ${avx2_flags} -O1 -Wno-psabi
      -include ${CMAKE_SOURCE_DIR}/tests/backends/emulated_avx512.h)
  else()
    add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  endif()
endif()

install(TARGETS bitlean LIBRARY DESTINATION bitlean/backends/cpu)

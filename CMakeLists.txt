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
# The compiler must not fuse multiply-adds: optimizers and quantizers give the same bits everywhere.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)

add_library(bitlean MODULE csrc/dispatch.cpp csrc/optimizer/optimizer_tasks.cpp)
set_target_properties(bitlean PROPERTIES PREFIX "lib" SUFFIX ".so")

# Compiles kernel sources for an instruction set; the other arguments are compiler flags.
function(add_instruction_set isa header sources)
  add_library(kernels_${isa} OBJECT ${sources})
  target_compile_definitions(kernels_${isa} PRIVATE
    BITLEAN_ISA=${isa} BITLEAN_SIMD_HEADER="simd/${header}")
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_link_libraries(bitlean PRIVATE kernels_${isa})
endfunction()

set(matrix_kernels csrc/matrix/matrix_kernels.cpp)
set(all_kernels csrc/optimizer/optimizer_kernels.cpp ${matrix_kernels})

add_instruction_set(scalar scalar.h "${all_kernels}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(bitlean PRIVATE BITLEAN_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  if(BITLEAN_EMULATE_AVX512)
    target_compile_definitions(bitlean PRIVATE BITLEAN_EMULATE_AVX512)
    set(emulated ${avx2} -Wno-psabi
      -include ${CMAKE_SOURCE_DIR}/tests/backends/emulated_avx512.h)
    set(avxvnni ${emulated})
    set(avx512bw ${emulated})
    set(avx512 ${emulated})
  else()
    set(avxvnni ${avx2} -mavxvnni)
    set(avx512bw ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    set(avx512 ${avx512bw} -mavx512vnni)
  endif()
  add_instruction_set(avx2 avx2.h "${all_kernels}" ${avx2})
  add_instruction_set(avxvnni avx2.h "${matrix_kernels}" ${avxvnni} -DBITLEAN_VNNI)
  add_instruction_set(avx512bw avx512.h "${all_kernels}" ${avx512bw})
  add_instruction_set(avx512 avx512.h "${matrix_kernels}" ${avx512} -DBITLEAN_VNNI)
endif()

install(TARGETS bitlean LIBRARY DESTINATION bitlean/backends/cpu)

# Builds the kernels once per instruction set, each as a Python module of its own, so that no code
# compiled for one set can be linked into another's.
cmake_minimum_required(VERSION 3.18)
project(surefoot LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "Surefoot needs GCC 12 or Clang 16, or newer. Set CXX to choose a compiler.")
endif()

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

set(flags_avx2 -DSUREFOOT_AVX2 -mavx2 -mfma -mf16c)
set(flags_avx512 -DSUREFOOT_AVX512 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl
                 -mavx512vnni -mavx512bf16)
set(flags_amx ${flags_avx512} -DSUREFOOT_AMX -mamx-tile -mamx-bf16 -mamx-int8)
set(flags_neon -DSUREFOOT_NEON -march=armv8.2-a+dotprod)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(instruction_sets amx avx512 avx2 portable)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(instruction_sets neon portable)
else()
  set(instruction_sets portable)
endif()

file(GLOB kernel_sources CONFIGURE_DEPENDS base/*.cpp matmul/*.cpp ops/*.cpp sampler/*.cpp)
set(binding_sources python/adapters.cpp python/exchange.cpp python/module.cpp python/ops.cpp
                    python/sampler.cpp python/storage.cpp)

foreach(isa IN LISTS instruction_sets)
  nanobind_add_module(_kernels_${isa} NOMINSIZE NOSTRIP NB_DOMAIN surefoot_${isa}
                      ${kernel_sources} ${binding_sources})
  target_include_directories(_kernels_${isa} PRIVATE .)
  target_compile_definitions(_kernels_${isa} PRIVATE SUREFOOT_MODULE=_kernels_${isa})
  # Only the FMAs that the source spells out are fused, so the bits do not depend on inlining.
  target_compile_options(_kernels_${isa} PRIVATE ${flags_${isa}} -ffp-contract=off
                         -fno-math-errno -fno-strict-aliasing)
  target_link_libraries(_kernels_${isa} PRIVATE Threads::Threads)
  install(TARGETS _kernels_${isa} LIBRARY DESTINATION surefoot/backends/cpu)
endforeach()

nanobind_add_module(_detect python/detect.cpp)
install(TARGETS _detect LIBRARY DESTINATION surefoot/backends/cpu)

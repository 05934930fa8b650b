cmake_minimum_required(VERSION 3.20...4.0)
project(taut LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

set(TAUT_SANITIZE "" CACHE STRING "The value of -fsanitize")
if(TAUT_SANITIZE)
  add_compile_options(-fsanitize=${TAUT_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${TAUT_SANITIZE})
endif()

# Fusing a multiply and an add at the compiler's whim would let two loops round differently.
function(taut_target name)
  target_include_directories(${name} PRIVATE csrc)
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno)
endfunction()

function(taut_tier name header)
  if(name STREQUAL "amx")
    add_library(taut_amx MODULE csrc/amx_tier.cpp)
    add_dependencies(taut_amx taut_avx512vbmi2)
  else()
    add_library(taut_${name} MODULE csrc/tier.cpp csrc/potential/tile.cpp)
  endif()
  taut_target(taut_${name})
  # The loops that matter are unrolled by hand; -O3 only doubles the build time.
  target_compile_options(taut_${name} PRIVATE -O2 ${ARGN})
  target_compile_definitions(taut_${name} PRIVATE TAUT_SIMD_HEADER="simd/${header}")
  set_target_properties(taut_${name} PROPERTIES PREFIX lib SUFFIX .so)
  install(TARGETS taut_${name} LIBRARY DESTINATION taut/kernels)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512_flags -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
  set(vbmi2_flags ${avx512_flags} -mavx512vnni -mavx512vbmi -mavx512vbmi2)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    taut_tier(amx amx.h ${vbmi2_flags} -mamx-tile -mamx-int8)
  endif()
  taut_tier(avx512vbmi2 avx512.h ${vbmi2_flags})
  taut_tier(avx512vnni avx512.h ${avx512_flags} -mavx512vnni)
  taut_tier(avx512 avx512.h ${avx512_flags})
  taut_tier(avx2 avx2.h -mavx2 -mfma -mf16c -mtune=haswell)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  taut_tier(neon neon.h -march=armv8.2-a+dotprod)
endif()
taut_tier(portable portable.h)

add_library(taut_core STATIC
  csrc/linear/checked.cpp csrc/lm/cache.cpp csrc/lm/executor.cpp csrc/lm/experts.cpp csrc/lm/program.cpp
  csrc/potential/neighbours.cpp csrc/potential/operator.cpp csrc/potential/system.cpp csrc/potential/training.cpp
  csrc/runtime/jobs.cpp csrc/runtime/program.cpp csrc/runtime/thread_pool.cpp csrc/runtime/tiers.cpp)
taut_target(taut_core)
target_link_libraries(taut_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(SKBUILD)
  # The pair style is compiled on the user's machine, against this library and the user's LAMMPS.
  add_library(taut_potential SHARED csrc/potential/interface.cpp)
  taut_target(taut_potential)
  target_link_libraries(taut_potential PRIVATE taut_core)
  install(TARGETS taut_potential LIBRARY DESTINATION taut/kernels)
  install(FILES csrc/potential/interface.h csrc/bindings/pair_taut.cpp csrc/bindings/lammps_exclusions.h
    DESTINATION taut/kernels)

  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native csrc/bindings/module.cpp)
  taut_target(_native)
  target_link_libraries(_native PRIVATE taut_core)
  install(TARGETS _native LIBRARY DESTINATION taut/kernels)
endif()

# The driver that runs the kernel tests under an emulator or a sanitizer.
add_executable(replay EXCLUDE_FROM_ALL tests/native/replay.cpp)
taut_target(replay)
target_link_libraries(replay PRIVATE taut_core)

cmake_minimum_required(VERSION 3.20...4.0)
project(taut LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

if(WIN32)
  # MSVC lacks the kernels' vector extensions, and GCC does not align their vectors on the stack (its bug 54412).
  if(MSVC OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    message(FATAL_ERROR "On Windows, taut needs Clang for MinGW, and this is ${CMAKE_CXX_COMPILER}. "
      "Install taut with pip, or configure with -G Ninja --toolchain cmake/toolchains/windows.cmake.")
  endif()
  add_compile_definitions(NOMINMAX WIN32_LEAN_AND_MEAN)
endif()

find_program(TAUT_CCACHE ccache)
if(TAUT_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${TAUT_CCACHE})
endif()

set(TAUT_TIERS all CACHE STRING "The tiers to build: all, native for this CPU's fastest, or a list of names")
set(TAUT_SANITIZE "" CACHE STRING "The value of -fsanitize")
if(TAUT_SANITIZE)
  add_compile_options(-fsanitize=${TAUT_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${TAUT_SANITIZE})
endif()
option(TAUT_PYTHON "Build the Python module, as pip always does")
if(SKBUILD)
  set(TAUT_PYTHON ON)
endif()

include(cmake/families.cmake)
include(cmake/kernels.cmake)
taut_core(os runtime graph)

if(TAUT_PYTHON AND NOT WIN32)
  # The pair style is compiled on the user's machine, against this library and the user's LAMMPS.
  add_library(taut_potential SHARED csrc/bindings/interface.cpp)
  taut_target(taut_potential)
  target_link_libraries(taut_potential PRIVATE host_os host_runtime host_potential)
  install(TARGETS taut_potential LIBRARY DESTINATION taut/kernels)
  install(FILES csrc/bindings/interface.h csrc/bindings/pair_taut.cpp csrc/bindings/lammps_checks.h
    csrc/bindings/lammps_compute.h csrc/bindings/lammps_exclusions.h csrc/bindings/lammps_frames.h
    csrc/bindings/lammps_host.h csrc/bindings/lammps_limit.h csrc/bindings/lammps_model.h
    csrc/bindings/lammps_options.h csrc/bindings/lammps_pair.h csrc/bindings/lammps_uncertainty.h
    DESTINATION taut/kernels)
endif()

if(TAUT_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native csrc/bindings/module.cpp)
  if(TARGET nanobind-static)
    set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
  if(APPLE AND zig_target)  # zig's linker does not read nanobind's list of Python's symbols.
    set_target_properties(_native PROPERTIES LINK_OPTIONS LINKER:-undefined,dynamic_lookup)
  endif()
  taut_target(_native)
  target_link_libraries(_native PRIVATE ${host_libraries})
  install(TARGETS _native LIBRARY DESTINATION taut/kernels)
endif()

# This program runs the kernel tests under an emulator or a sanitizer.
add_executable(replay EXCLUDE_FROM_ALL tests/native/replay.cpp)
taut_target(replay)
target_link_libraries(replay PRIVATE ${host_libraries})

# This one also runs the avxvnni tier on a CPU that lacks it.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND "avxvnni" IN_LIST built_tiers)
  add_executable(replay_vnni EXCLUDE_FROM_ALL tests/native/replay.cpp tests/native/emulated_vnni.cpp)
  taut_target(replay_vnni)
  target_link_libraries(replay_vnni PRIVATE ${host_libraries})
  target_link_options(replay_vnni PRIVATE LINKER:--wrap=_ZN4taut2os8cpu_runsEPKc)
endif()

# Builds for Apple silicon on another system, to check that taut compiles and links. A Mac needs no toolchain.

set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_INSTALL_NAME_TOOL false)  # CMake insists on one, though only installing would run it.
set(CMAKE_MODULE_LINKER_FLAGS_INIT -shared)  # zig ignores -bundle.
set(zig_target aarch64-macos.13.0)
include(${CMAKE_CURRENT_LIST_DIR}/zig.cmake)

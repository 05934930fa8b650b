# Builds for x86-64 Windows, on Windows or on another system. The C++ library is linked statically, so the result needs
# only the Universal C Runtime, which is part of Windows.

if(NOT CMAKE_HOST_WIN32)
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_SYSTEM_PROCESSOR AMD64)
endif()
set(zig_target x86_64-windows-gnu)
include(${CMAKE_CURRENT_LIST_DIR}/zig.cmake)

# Compiles with the Clang of the Python package ziglang, for the system that `zig_target` names. It brings its own
# headers and linker, and gives the same code on any host.

find_program(Python_EXECUTABLE NAMES python python3 REQUIRED)
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES Python_EXECUTABLE)
execute_process(COMMAND ${Python_EXECUTABLE} -X utf8 -c "import ziglang; print(ziglang.__path__[0], end='')"
  OUTPUT_VARIABLE zig_folder ENCODING UTF-8 COMMAND_ERROR_IS_FATAL ANY)
find_program(zig zig PATHS ${zig_folder} NO_DEFAULT_PATH NO_CACHE REQUIRED)

# Without a target, zig would use every instruction of the CPU that it runs on.
set(CMAKE_CXX_COMPILER ${zig} c++ -target ${zig_target})
set(CMAKE_CXX_FLAGS_INIT -g0)
set(CMAKE_AR ${zig} CACHE FILEPATH "")
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "<CMAKE_AR> ar rcs <TARGET> <OBJECTS>")
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)

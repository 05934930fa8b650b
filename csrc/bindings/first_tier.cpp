// Prints the first of its arguments that names a tier which this CPU runs. CMake runs it for TAUT_TIERS=native.
#include <cstdio>

#include "os/cpu.h"

int main(int count, char** arguments) {
    for (int at = 1; at < count; ++at)
        if (taut::os::cpu_runs(arguments[at])) return std::fputs(arguments[at], stdout) < 0;
    return 1;
}

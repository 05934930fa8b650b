#include "os/cores.h"

#ifdef __linux__
#include <sched.h>
#endif

namespace taut::os {

#ifdef __linux__
int current_core() { return sched_getcpu(); }

void leave_core(int core) {
    cpu_set_t allowed;
    if (core < 0 || core != current_core() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    cpu_set_t others = allowed;
    CPU_CLR(core, &others);
    if (CPU_COUNT(&others) && !sched_setaffinity(0, sizeof others, &others))
        sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
int current_core() { return -1; }
void leave_core(int) {}
#endif

}  // namespace taut::os

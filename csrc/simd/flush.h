// While a FlushToZero lives, its thread treats subnormal floats as zero. x86 can be a hundred times slower on them.
#pragma once

namespace taut {

struct FlushToZero {
#ifdef __x86_64__
    const unsigned saved = __builtin_ia32_stmxcsr();
    FlushToZero() { __builtin_ia32_ldmxcsr(saved | 0x8040); }
    ~FlushToZero() { __builtin_ia32_ldmxcsr(saved); }
#endif
};

}  // namespace taut

// Linked into the replay program, this lets any x86-64 Linux machine with AVX2 run the avxvnni libraries as they ship.
// qemu lacks AVX-VNNI. Here, the first time that a vpdpbusd faults, it is overwritten with a jump to AVX2 code that has
// the same effect. Handling every fault would be a hundred times slower.
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <string_view>

// The linker's --wrap sends the calls of taut::os::cpu_runs here. The CPU then seems to have AVX-VNNI and no AVX-512.
extern "C" bool __real__ZN4taut2os8cpu_runsEPKc(const char* tier);
extern "C" bool __wrap__ZN4taut2os8cpu_runsEPKc(const char* tier) {
    const std::string_view name = tier;
    return (name == "avxvnni" || name == "avx2") && __real__ZN4taut2os8cpu_runsEPKc("avx2");
}

// Above its return address lie the unsigned bytes, the signed bytes, the sums, and room for three more vectors.
// It adds to the sums, and changes neither a register nor a flag.
extern "C" void dot_on_stack();
asm(R"(
    .pushsection .text
dot_on_stack:
    vmovdqu %ymm0, 104(%rsp)
    vmovdqu %ymm1, 136(%rsp)
    vmovdqu %ymm2, 168(%rsp)
    vmovdqu 8(%rsp), %ymm0
    vmovdqu 40(%rsp), %ymm1
    vpsrlw $8, %ymm0, %ymm2
    vpsraw $8, %ymm1, %ymm0
    vpmaddwd %ymm0, %ymm2, %ymm2
    vmovdqu 8(%rsp), %ymm0
    vpsllw $8, %ymm0, %ymm0
    vpsrlw $8, %ymm0, %ymm0
    vpsllw $8, %ymm1, %ymm1
    vpsraw $8, %ymm1, %ymm1
    vpmaddwd %ymm0, %ymm1, %ymm1
    vpaddd %ymm1, %ymm2, %ymm2
    vpaddd 72(%rsp), %ymm2, %ymm2
    vmovdqu %ymm2, 72(%rsp)
    vmovdqu 104(%rsp), %ymm0
    vmovdqu 136(%rsp), %ymm1
    vmovdqu 168(%rsp), %ymm2
    ret
    .popsection
)");

namespace {

constexpr int kLength = 5;  // Both a vpdpbusd of three registers and a jump have this many bytes.
constexpr uint8_t kJump = 0xe9, kInvalid = 0x06, kLoad = 0x6f, kStore = 0x7f;
constexpr int kFrame = 128 + 6 * 32;  // The first 128 bytes below the stack pointer belong to the running function.
constexpr size_t kPageBytes = 4096, kStubsBytes = 16 << 20, kMostStubBytes = 128;

int32_t distance(const uint8_t* from, const uint8_t* to) {
    if (to - from != int32_t(to - from)) std::abort();
    return int32_t(to - from);
}

struct Assembler {
    uint8_t* at;

    void bytes(std::initializer_list<uint8_t> values) {
        for (uint8_t value : values) *at++ = value;
    }
    template <class Number>
    void number(Number value) {
        std::memcpy(at, &value, sizeof value), at += sizeof value;
    }
    // This is lea offset(%rsp), %rsp, which leaves the flags alone.
    void move_stack(int32_t offset) { bytes({0x48, 0x8d, 0xa4, 0x24}), number(offset); }
    // This is vmovdqu between a ymm register and offset(%rsp).
    void move_vector(uint8_t opcode, int ymm, uint8_t offset) {
        bytes({0xc5, uint8_t(ymm < 8 ? 0xfe : 0x7e), opcode, uint8_t(0x44 | ymm % 8 << 3), 0x24, offset});
    }
    // The callee's address lies in the code, where a short jump skips it.
    void call(void (*callee)()) { bytes({0xff, 0x15, 2, 0, 0, 0, 0xeb, 8}), number(callee); }
    void jump(const uint8_t* to) { bytes({kJump}), number(distance(at + 4, to)); }
};

// A jump reaches 2 GB, so the stubs are mapped as the libraries are, and land near them.
Assembler stubs{static_cast<uint8_t*>(
    mmap(nullptr, kStubsBytes, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))};
const uint8_t* const stubs_end = stubs.at + kStubsBytes;

// Matches VEX.256.66.0F38.W0 50 with three registers. Any other illegal instruction must end the program.
bool is_vpdpbusd(const uint8_t* code) {
    return code[0] == 0xc4 && (code[1] & 0x1f) == 2 && (code[2] & 0x87) == 5 && code[3] == 0x50 && code[4] >= 0xc0;
}

void patch(uint8_t* code) {
    const int sums = (code[4] >> 3 & 7) | (code[1] & 0x80 ? 0 : 8);
    const int weights = ~code[2] >> 3 & 15, inputs = (code[4] & 7) | (code[1] & 0x20 ? 0 : 8);
    const int32_t to_stub = distance(code + kLength, stubs.at);
    if (stubs.at + kMostStubBytes > stubs_end) std::abort();
    stubs.move_stack(-kFrame);
    stubs.move_vector(kStore, weights, 0), stubs.move_vector(kStore, inputs, 32), stubs.move_vector(kStore, sums, 64);
    stubs.call(dot_on_stack);
    stubs.move_vector(kLoad, sums, 64);
    stubs.move_stack(kFrame);
    stubs.jump(code + kLength);

    uint8_t* page = code - reinterpret_cast<uintptr_t>(code) % kPageBytes;
    if (mprotect(page, code + kLength - page, PROT_READ | PROT_WRITE | PROT_EXEC)) std::abort();
    // Another thread that gets here meanwhile faults, and waits for its turn in the handler.
    volatile uint8_t* target = code;
    target[0] = kInvalid;
    for (int byte = 0; byte < 4; ++byte) target[1 + byte] = uint8_t(to_stub >> 8 * byte);
    target[0] = kJump;
}

void handle_fault(int, siginfo_t*, void* context) {
    static std::atomic_flag busy;
    while (busy.test_and_set()) continue;
    auto* code = reinterpret_cast<uint8_t*>(static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_RIP]);
    if (is_vpdpbusd(code))
        patch(code);
    else if (code[0] != kJump)
        signal(SIGILL, SIG_DFL);
    busy.clear();
}

[[maybe_unused]] const int installed = [] {
    struct sigaction action = {};
    action.sa_sigaction = handle_fault, action.sa_flags = SA_SIGINFO;
    return sigaction(SIGILL, &action, nullptr);
}();

}  // namespace

// Reads what the packed layouts share: bit planes, runs of variable length and scales.
// docs/formats.md has the bit order.
#pragma once

#include "linear/kernels/blocks.h"
#include "simd/bytes.h"

namespace taut {

constexpr int kUnitQuads = kUnitInputs / 4;

// Returns the kWidth-bit plane's share of a code, moved to its place above the wider planes.
template <int kBits, int kQuads, int kWidth>
TAUT_INLINE Words read_plane(const uint8_t* unit, int quad) {
    if constexpr (!(kBits & kWidth)) return Words{};
    constexpr int kBelow = kBits & ~(2 * kWidth - 1), kPerByte = 8 / kWidth;
    constexpr uint32_t kMask = (((1u << kWidth) - 1) << kBelow) * 0x01010101u;
    Words bytes = load<Words>(unit + 64 * (kBelow * kQuads / 8 + quad / kPerByte));
    int shift = quad % kPerByte * kWidth - kBelow;
    return (shift >= 0 ? bytes >> shift : bytes << -shift) & kMask;
}

// Returns a byte for each code of one quad, for the kLanes outputs that `unit` points at.
template <int kBits, int kQuads = kUnitQuads>
TAUT_INLINE Words read_codes(const uint8_t* unit, int quad) {
    if constexpr (kBits == 8) return load<Words>(unit + 64 * quad);
    return read_plane<kBits, kQuads, 4>(unit, quad) | read_plane<kBits, kQuads, 2>(unit, quad) |
           read_plane<kBits, kQuads, 1>(unit, quad);
}

// Points into a tile's run of values.
// One `keep_inside` for each unit is enough, since kRunPadding bytes follow the last run.
struct Run {
    const uint8_t* at;

    TAUT_INLINE Words take(uint64_t mask, Words others = Words{}) {
        const Words values = expand_bytes(at, mask, others);
        at += std::popcount(mask);
        return values;
    }
    TAUT_INLINE void keep_inside(const uint8_t* last) { at = std::min(at, last); }
};

TAUT_INLINE const uint8_t* last_run_start(const Matrix& matrix) { return matrix.runs + matrix.run_bytes - kRunPadding; }

// Returns the bits of vector `v` in a quad's mask.
TAUT_INLINE uint64_t read_mask(const uint8_t* unit, int quad, int v) {
    return load<uint64_t>(unit + 8 * quad) >> v * kVectorBytes & kVectorMask;
}

TAUT_INLINE Floats load_e8m0(const uint8_t* from) { return Floats(load_u8(from) << 23); }

TAUT_INLINE Floats load_e4m3(const uint8_t* from) {
    const Words size = load_u8(from) & 127;
    return size < 8 ? to_floats(Ints(size)) * 0x1p-9f : Floats((size << 20) + (120u << 23));
}

}  // namespace taut

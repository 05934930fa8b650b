// The storage "trellis" has codes of 2 to 6 bits, and a weight's level also depends on the codes that follow its own.
// Bytes:  up to four lines of a unit hold a bit stream for each of their byte positions. It runs on into the first
//         line, two bytes further along within 16. Any further lines hold plain bits. docs/formats.md has the details.
// Speed:  a level is the sum of two 16-entry look-ups, and each nibble of the stream serves two weights.
// Twin:   taut.formats.trellis.TrellisGrid.levels_of.
#include "linear_int8/kernels/grouped.h"

namespace taut {
namespace {

template <int kBits>
struct TrellisReader : FixedLength<kBits> {
    static constexpr bool kFullRange = kBits == 6;
    static constexpr bool kJoinsQuads = !kFullRange;
    static constexpr int kZero = kFullRange ? kFullRangeZero : kTableZero;
    static constexpr int kStreamBits = std::min(kBits, 4), kPlainBits = kBits - kStreamBits;
    static constexpr int kLag =
        kStreamBits == 4 ? 1 : 6 / kStreamBits;  // A weight's two nibbles are this many codes apart.
    static constexpr int kNibbleQuads = 4 / std::max(kPlainBits, 1);  // This many quads share a nibble of plain bits.
    Words near, far, plain[kNibbleQuads];

    explicit TrellisReader(const Matrix& matrix)
        : near(add_to_bytes(load_table(matrix.levels), kZero)), far(load_table(matrix.levels + 16)) {
        for (int quad = 0; kPlainBits && quad < kNibbleQuads; ++quad) {
            const Words codes = load_table(kCounting) >> quad * kPlainBits & ((1 << kPlainBits) - 1) * 0x01010101u;
            plain[quad] = look_up_bytes(load_table(matrix.levels + 32), codes);
        }
    }

    template <class Use>
    TAUT_INLINE void read(const uint8_t* unit, auto&, int ahead, Use use) const {
        if (ahead) this->fetch(unit + ahead);
        TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            const uint8_t* bytes = unit + v * kVectorBytes;
            Words lines[kStreamBits + 1], nibbles[kUnitQuads + kLag];
            TAUT_UNROLL for (int line = 0; line < kStreamBits; ++line) lines[line] = load<Words>(bytes + 64 * line);
            lines[kStreamBits] = following(low_nibbles(lines[0]));
            TAUT_UNROLL for (int at = 0; at < kUnitQuads + kLag; ++at) nibbles[at] =
                at < kUnitQuads ? nibble_at(lines, kStreamBits * at) : following(nibbles[at - kUnitQuads]);
            TAUT_UNROLL for (int quad = 0; quad < kUnitQuads; ++quad) {
                Words levels =
                    add_bytes(look_up_nibbles(near, nibbles[quad]), look_up_nibbles(far, nibbles[quad + kLag]));
                if constexpr (kPlainBits > 0) {
                    const int nibble = quad / kNibbleQuads;
                    const Words bits = load<Words>(bytes + 64 * (kStreamBits + nibble / 2));
                    levels = add_bytes(levels, look_up_nibbles(plain[quad % kNibbleQuads],
                                                               nibble % 2 ? high_nibbles(bits) : low_nibbles(bits)));
                }
                use(quad, v, levels);
            }
        }
    }

   private:
    static constexpr uint8_t kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1};

    // Moves each stream's continuation to the stream's own byte.
    static TAUT_INLINE Words following(Words bytes) { return look_up_bytes(bytes, load_table(kCounting + 2)); }

    // Returns the stream's four bits from `bit` on, as look_up_nibbles takes them.
    static TAUT_INLINE Words nibble_at(const Words* lines, int bit) {
        const int line = bit / 8, shift = bit % 8;
        if (shift == 4) return high_nibbles(lines[line]);
        if (shift < 4) return low_nibbles(lines[line] >> shift);
        return join_nibbles((0xffu >> shift) * 0x01010101u, lines[line] >> shift, lines[line + 1] << (8 - shift));
    }
};

void read_trellis(const Record& record, CheckedMatrix& checked) {
    const int bits = checked.matrix.bits = record.integer("bits", 2, 6);
    read_units(record, checked.matrix, bits);
    with_constant<6, 2>(bits, [&](auto known) { use_byte_reader<TrellisReader<known>>(record, checked); });
    require(checked.matrix.scaling == Scaling::none, "trellis codes have no group scales");
}

const Storage trellis("trellis", read_trellis);

}  // namespace
}  // namespace taut

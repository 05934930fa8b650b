// This is the product of byte_panel.h on the matrix registers. It multiplies 16 rows by one group at a time.
// Speed:  the panel's halves take turns, so that the vector units scale the sums of one while the matrix unit works on
//         the other. In plain order a group takes nearly twice as long.
// Order:  that of grouped.h, so the outputs are the same to the bit.
// Bounds: a short block of rows reads on, into kOperandPadding at the most, and ignores those sums.
#pragma once

#include "linear_int8/kernels/byte_panel.h"

namespace taut {

// Fetches some bytes in a given number of steps. Eight streams arrive a fifth sooner than one.
class Fetcher {
   public:
    Fetcher() = default;
    Fetcher(const uint8_t* first, size_t bytes, size_t steps)
        : first_(first), stream_bytes_(bytes / kStreams), pace_((bytes + steps - 1) / steps) {}

    TAUT_INLINE void step() {
        prefetch_to_l2(first_ + taken_ % kStreams * stream_bytes_ + taken_ / kStreams * pace_);
        ++taken_;
    }

   private:
    static constexpr size_t kStreams = 8;
    const uint8_t* first_;
    size_t stream_bytes_, pace_, taken_ = 0;
};

class AmxProduct {
   public:
    static constexpr int kLeastRows = 10;  // Fewer rows are as fast on the vector units.

    AmxProduct(const Matrix& matrix, const Operand& x, Rows output, float* totals)
        : matrix_(matrix),
          x_(x),
          output_(output),
          totals_(totals),
          depth_(matrix.group % 64 ? 32 : 64),
          scope_(depth_) {}

    // A short panel repeats its last tile.
    template <class Reader>
    __attribute__((noinline)) void run(int first, int last) {
        const Reader reader(matrix_);
        const GroupedShape shape(matrix_);
        const int span = kMaxGroup / matrix_.group * shape.group_units;
        const size_t unit_bytes = Reader::kUnitBytes, tile_bytes = shape.units * unit_bytes;
        const size_t fetches =
            kPanelTiles * kUnitFetches * shape.units + 2 * std::min(x_.rows, kFetchingRows) * shape.groups;
        for (first_tile_ = first; first_tile_ < last; first_tile_ += kPanelTiles) {
            tiles_ = std::min(kPanelTiles, last - first_tile_);
            typename Reader::Place places[kPanelTiles];
            for (int t = 0; t < kPanelTiles; ++t) places[t] = reader.start(first_tile_ + std::min(t, tiles_ - 1));
            const uint8_t* const codes = matrix_.data + first_tile_ * tile_bytes;
            next_codes_ = {codes + kPanelTiles * tile_bytes, kPanelTiles * tile_bytes, fetches};
            for (int unit = 0; unit < shape.units; unit += span) {
                const int units = std::min(span, shape.units - unit);
                for (int t = 0; t < kPanelTiles; ++t) {
                    for (int left = kUnitFetches * units; left > 0; --left) next_codes_.step();
                    decode_tile<Decoded::levels>(reader,
                                                 codes + std::min(t, tiles_ - 1) * tile_bytes + unit * unit_bytes,
                                                 places[t], units, &panel_.weights[0][t]);
                }
                panel_.first_group = unit / shape.group_units, panel_.quads = units * kUnitQuads;
                multiply_panel();
            }
        }
    }

   private:
    static_assert(kTileVectors == 1 && kPanelTiles == 4 && (kAmxLines - 1) * kMaxGroup <= kOperandPadding);
    // Few rows are bound by memory, so the next panel is fetched both while decoding and with the first rows.
    static constexpr int kUnitFetches = 2, kFetchingRows = 32;

    // A block is some rows and one of the panel's groups.
    struct Block {
        int row, rows, group;
    };

    template <int kHalf>
    TAUT_INLINE void multiply(Block block) {
        constexpr int kLeft = 2 * kHalf, kRight = kLeft + 1, kInputs = 4 + kHalf;
        const int size = matrix_.group, first = block.group * size / 4, end = std::min(first + size / 4, panel_.quads);
        const uint8_t* inputs = x_.data + entry_of(block) * size;
        amx_clear<kLeft>(), amx_clear<kRight>();
        for (int quad = first; quad < end; quad += depth_ / 4, inputs += depth_) {
            amx_load<kInputs>(inputs, size);
            amx_load<6>(&panel_.weights[quad][kLeft], sizeof panel_.weights[0]), amx_dot<kLeft, kInputs, 6>();
            amx_load<7>(&panel_.weights[quad][kRight], sizeof panel_.weights[0]), amx_dot<kRight, kInputs, 7>();
        }
    }

    template <int kHalf>
    TAUT_INLINE void keep() {
        amx_store<2 * kHalf>(sums_[2 * kHalf]), amx_store<2 * kHalf + 1>(sums_[2 * kHalf + 1]);
    }

    template <int kHalf>
    TAUT_INLINE void add_to_totals(Block block) {
        const Floats scales[] = {panel_.scales[block.group][2 * kHalf], panel_.scales[block.group][2 * kHalf + 1]};
        const float* input_scales = x_.scales + entry_of(block);
        float* totals = totals_ + block.row * kPanelOutputs + 2 * kHalf * kLanes;
        const bool started = panel_.first_group + block.group > 0;
        const bool fetches = block.row < kFetchingRows;
        Fetcher next_codes = next_codes_;
        _Pragma("GCC unroll 4") for (int r = 0; r < block.rows; ++r) {
            const Floats input_scale = splat(input_scales[r]);
            TAUT_UNROLL for (int v = 0; v < 2; ++v) {
                float* total = totals + r * kPanelOutputs + v * kLanes;
                const Floats before = started ? load<Floats>(total) : Floats{};
                store(total, fma(to_floats(sums_[2 * kHalf + v][r]), scales[v] * input_scale, before));
            }
            if (fetches) next_codes.step();
        }
        next_codes_ = next_codes;
        if (kHalf && (panel_.first_group + block.group + 1) * matrix_.group >= matrix_.inputs) write(block);
    }

    __attribute__((noinline)) void write(Block block) const {
        const Matrix matrix = matrix_;  // The stores below could alias the original.
        for (int row = block.row; row < block.row + block.rows; ++row)
            for (int t = 0; t < tiles_; ++t) {
                const int first_output = (first_tile_ + t) * kTileOutputs;
                prefetch_to_l2(output_[row + kAmxLines] + first_output);
                finish(matrix, load<Floats>(totals_ + row * kPanelOutputs + t * kLanes), first_output, output_[row]);
            }
    }

    __attribute__((noinline)) void multiply_panel() {
        load_scales(matrix_, panel_, first_tile_, tiles_);
        // The last group may end halfway through a register.
        for (int quad = panel_.quads; quad % (depth_ / 4); ++quad) std::ranges::fill(panel_.weights[quad], Words{});
        const int groups = ceil_div(4 * panel_.quads, matrix_.group);
        Block earlier{};
        for (int row = 0; row < x_.rows; row += kAmxLines)
            for (int group = 0; group < groups; ++group) {
                const Block block{row, std::min(kAmxLines, x_.rows - row), group};
                multiply<0>(block);
                if (earlier.rows) keep<1>(), add_to_totals<0>(earlier);
                multiply<1>(block), keep<0>();
                if (earlier.rows) add_to_totals<1>(earlier);
                earlier = block;
            }
        keep<1>(), add_to_totals<0>(earlier), add_to_totals<1>(earlier);
    }

    size_t entry_of(Block block) const { return size_t(panel_.first_group + block.group) * x_.rows + block.row; }

    BytePanel panel_;
    Ints sums_[kPanelTiles][kAmxLines];
    const Matrix matrix_;
    const Operand x_;
    const Rows output_;
    float* const totals_;
    const int depth_;  // One instruction takes this many inputs.
    const AmxScope scope_;
    int first_tile_, tiles_;
    Fetcher next_codes_;
};

}  // namespace taut

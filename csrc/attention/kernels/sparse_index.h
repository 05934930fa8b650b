// RocketKV's second stage estimates each small group's best score from a few channels, and attends to the best groups.
// Bytes:  see SparseIndex in contract.h. A row is the fp32 scales of a key and a value, then their codes:
//         number = offset + step * scale * code. With 4 bits, byte i holds channel i below channel i + padded / 2.
// Speed:  bound by memory, in scattered reads, so rows are fetched a block before their turn.
// Twin:   taut.lm.state.reference_attention.
#pragma once

#include "attention/kernels/softmax.h"
#include "simd/quads.h"

namespace taut {

constexpr int kChannelsAtOnce = 4;

// Loads the codes of the channels from `at`, and of those padded / 2 further on.
template <int kBits>
TAUT_INLINE std::array<Floats, 2> code_pair(const uint8_t* codes, int padded, int at) {
    if constexpr (kBits == 16)
        return {to_floats(load_i16(codes + 2 * at)), to_floats(load_i16(codes + 2 * at + padded))};
    const Ints bytes = Ints(load_u8(codes + at));
    if constexpr (kBits == 8) return {to_floats(bytes - 128), to_floats(Ints(load_u8(codes + at + padded / 2)) - 128)};
    return {to_floats((bytes & 15) - 8), to_floats((bytes >> 4) - 8)};
}

// Sums the softmax of each `stepped` query's estimates for the groups. `spare` is as long as `estimates`.
__attribute__((noinline)) inline void estimate_groups(const Attention& job, const float* stepped, size_t stride,
                                                      int groups, float* estimates, float* spare) {
    const SparseIndex& sparse_index = job.sparse_index;
    const int size = job.head_size, heads = job.queries_per_token;
    const uint8_t* index = sparse_index.data + 16 * SparseIndex::padded(size);
    alignas(64) float strengths[kMaxHeadSize], sums[kMaxHeadSize], factors[kMaxHeadSize + kChannelsAtOnce];
    for (int at = 0; at < SparseIndex::padded(size); at += kLanes) {
        Floats strength{}, sum{};
        for (int head = 0; head < heads; ++head) {
            const Floats query = load<Floats>(stepped + head * stride + at);
            strength += abs(query), sum += query;
        }
        store(strengths + at, strength), store(sums + at, sum);
    }
    const uint8_t* bounds[kMaxHeadSize + kChannelsAtOnce];
    int channels[kMaxHeadSize], count = 0;
    for (int channel = 0; channel < size && count < sparse_index.channels; ++channel) {
        Ints stronger{};
        for (int at = 0; at < SparseIndex::padded(size); at += kLanes)
            stronger -= load<Floats>(strengths + at) > strengths[channel];
        if (sum_lanes(stronger)[0] >= sparse_index.channels) continue;
        bounds[count] = index + (2 * channel + (sums[channel] <= 0)) * sparse_index.index_stride();
        channels[count++] = channel;
    }

    // Each channel's run is fetched from start to end: many runs side by side would miss a DRAM row with every line.
    const int padded = round_up(groups, kLineBytes);
    int fetched_channel = 0, fetched_bytes = 0;
    auto fetch = [&](int lines) {
        for (; lines > 0 && fetched_channel < count; --lines) {
            prefetch_to_l2(bounds[fetched_channel] + fetched_bytes);
            if ((fetched_bytes += kLineBytes) == padded) fetched_bytes = 0, ++fetched_channel;
        }
    };
    fetch((kChannelsAtOnce + 1) * padded / kLineBytes);
    std::fill_n(bounds + count, kChannelsAtOnce, count ? bounds[count - 1] : index);
    std::fill_n(factors + count, kChannelsAtOnce, 0.0f);
    for (int head = 0; head < heads; ++head) {
        float* scores = heads > 1 ? spare : estimates;
        for (int i = 0; i < count; ++i) factors[i] = stepped[head * stride + channels[i]] / kIndexSteps;
        std::fill_n(scores, padded, 0.0f);
        for (int first = 0; first < count; first += kChannelsAtOnce) {
            const uint8_t* runs[kChannelsAtOnce];
            Floats own[kChannelsAtOnce];
            TAUT_UNROLL for (int i = 0; i < kChannelsAtOnce; ++i) runs[i] = bounds[first + i],
                                                                  own[i] = splat(factors[first + i]);
            for (int line = 0; line < padded; line += kLineBytes) {
                fetch(kChannelsAtOnce);
                TAUT_UNROLL for (int v = 0; v < kPageVectors; ++v) {
                    const int at = line + v * kLanes;
                    Floats sum = load<Floats>(scores + at);
                    TAUT_UNROLL for (int i = 0; i < kChannelsAtOnce; ++i) sum =
                        fma(own[i], to_floats(Ints(load_u8(runs[i] + at))), sum);
                    store(scores + at, sum);
                }
            }
        }
        if (heads == 1) return;  // A softmax keeps the order.
        std::fill(scores + groups, scores + padded, kLowestFloat);
        Floats peak = splat(kLowestFloat), total{};
        for (int at = 0; at < padded; at += kLanes) peak = max(peak, load<Floats>(scores + at));
        peak = max_lanes(peak);
        for (int at = 0; at < padded; at += kLanes) {
            store(scores + at, exp2(load<Floats>(scores + at) - peak));
            total += load<Floats>(scores + at);
        }
        const Floats inverse = 1 / sum_lanes(total);
        for (int at = 0; at < padded; at += kLanes)
            store(estimates + at,
                  fma(load<Floats>(scores + at), inverse, head ? load<Floats>(estimates + at) : Floats{}));
    }
}

// Lists the `wanted` largest estimates in their own order, the earliest among equals, by bisecting for a threshold.
__attribute__((noinline)) inline int choose_groups(float* estimates, int groups, int wanted, int32_t* chosen) {
    const int padded = round_up(groups, kLanes);
    Ints* ranks = reinterpret_cast<Ints*>(estimates);
    Ints least = Ints{} + INT32_MAX, most = Ints{} + INT32_MIN;
    for (int at = 0; at < padded; at += kLanes) {  // Ranks are integers in the floats' order.
        const Ints bits = load<Ints>(estimates + at), rank = bits ^ (bits >> 31 & INT32_MAX),
                   real = lane_numbers() + at < groups;
        least = min(least, real ? rank : least), most = max(most, real ? rank : most);
        store(estimates + at, real ? rank : Ints{} + INT32_MIN);
    }
    // More than `wanted` reach `low`, unless that is all there are, and `above` of them reach `high`.
    int64_t low = reduce(least, [](Ints a, Ints b) { return min(a, b); })[0], high = int64_t(max_lanes(most)[0]) + 1;
    int above = 0;
    while (above < wanted && high - low > 1) {
        const int32_t middle = int32_t((low + high) >> 1);
        Ints reached{};
        for (int v = 0; v < padded / kLanes; ++v) reached -= load<Ints>(ranks + v) >= middle;
        if (const int count = sum_lanes(reached)[0]; count > wanted)
            low = middle;
        else
            high = middle, above = count;
    }
    int count = 0, ties = wanted - above;
    for (int at = 0; at < padded; at += kLanes) {
        const Ints rank = load<Ints>(estimates + at);
        unsigned lanes = lane_bits(rank > int32_t(high - 1));
        for (unsigned tied = ties ? lane_bits((rank == int32_t(low)) & (lane_numbers() + at < groups)) : 0;
             tied && ties; --ties)
            lanes |= tied & -tied, tied &= tied - 1;
        store(chosen + count, pack_lanes(lane_numbers() + at, lanes));
        count += std::popcount(lanes);
    }
    return count;
}

// The sums are left in the codes' units. Each `stepped` query is followed by its product with the keys' offsets.
template <int kBits>
__attribute__((noinline)) void attend_rows(const Attention& job, const float* stepped, size_t stride,
                                           const int32_t* tokens, int count, const Sums& sums, int first_row) {
    const int padded = SparseIndex::padded(job.head_size);
    const size_t row_bytes = job.sparse_index.row_bytes(job.head_size), value_start = 8 + padded * kBits / 8;
    const uint8_t* rows = job.sparse_index.data + job.sparse_index.rows_start(job.head_size);
    // Half a row of the next block is fetched with each key and each value, which keeps memory busy throughout.
    const size_t half = row_bytes / 2;
    auto fetch = [&](int at, size_t start) __attribute__((always_inline)) {  // GCC drops a call that only prefetches.
        const uint8_t* part = rows + tokens[std::min(at, count - 1)] * row_bytes + start;
        for (size_t byte = 0; byte < half + (start ? kLineBytes - 1 : 0); byte += kLineBytes)
            prefetch_to_l2(part + std::min(byte, half - 1));
    };
    for (int at = 0; at < kPageSlots; ++at) fetch(at, 0), fetch(at, half);
    for (int first = 0; first < count; first += kPageSlots)
        for (int head = 0; head < job.queries_per_token; ++head) {
            const int slots = std::min(kPageSlots, count - first), vectors = ceil_div(slots, kLanes);
            const bool fetches = head == 0 && first + kPageSlots < count;
            const float* query = stepped + head * stride;
            const uint8_t* listed[kPageSlots];
            alignas(64) PageWeights weights;
            for (int start = 0; start < slots; start += kLanes) {
                Floats products[kLanes];
                for (int slot = start; slot < start + kLanes; ++slot) {
                    if (fetches) fetch(first + kPageSlots + slot / 2, slot % 2 * half);
                    const uint8_t* row = listed[slot] = rows + tokens[first + std::min(slot, slots - 1)] * row_bytes;
                    Floats low{}, high{};
                    for (int at = 0; 2 * at < padded; at += kLanes) {
                        const auto [first_half, second_half] = code_pair<kBits>(row + 8, padded, at);
                        low = fma(first_half, load<Floats>(query + at), low);
                        high = fma(second_half, load<Floats>(query + padded / 2 + at), high);
                    }
                    products[slot - start] = (low + high) * load<float>(row);
                }
                store(weights + start, sum_each(products) + query[padded]);
            }
            const float decay = soften(weights, {0, slots}, vectors, sums, first_row + head);
            for (int at = 0; 2 * at < padded; at += 2 * kLanes)
                with_constant<2>(std::min(2, (padded / 2 - at) / kLanes), [&](auto pairs) {
                    constexpr int kPairs = pairs;
                    auto place = [&](int pair, int side) {
                        return sums.mix(first_row + head) + at + pair * kLanes + side * padded / 2;
                    };
                    Floats mix[kPairs][2];
                    TAUT_UNROLL for (int i = 0; i < 2 * kPairs; ++i) mix[i / 2][i % 2] =
                        load<Floats>(place(i / 2, i % 2)) * decay;
                    for (int slot = 0; slot < slots; ++slot) {
                        if (fetches && at == 0) fetch(first + 3 * kPageSlots / 2 + slot / 2, slot % 2 * half);
                        const Floats weight = splat(weights[slot] * load<float>(listed[slot] + 4));
                        TAUT_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
                            const auto [low, high] =
                                code_pair<kBits>(listed[slot] + value_start, padded, at + pair * kLanes);
                            mix[pair][0] = fma(low, weight, mix[pair][0]),
                            mix[pair][1] = fma(high, weight, mix[pair][1]);
                        }
                    }
                    TAUT_UNROLL for (int i = 0; i < 2 * kPairs; ++i) store(place(i / 2, i % 2), mix[i / 2][i % 2]);
                });
        }
}

// Attends for one token, whose sums start clear at `first_row`.
inline void attend_sparse_index(const Attention& job, const float* queries, const Sums& sums, int first_row,
                                float* scratch) {
    const SparseIndex& sparse_index = job.sparse_index;
    const int padded = SparseIndex::padded(job.head_size), heads = job.queries_per_token;
    const size_t stride = padded + 16;
    auto channels = [&](int table, int at) { return load<Floats>(sparse_index.data + 4 * (table * padded + at)); };
    float *stepped = scratch, *estimates = stepped + heads * stride, *spare = estimates + sparse_index.index_stride();
    for (int head = 0; head < heads; ++head) {
        Floats constant{};
        for (int at = 0; at < padded; at += kLanes) {
            const Floats query = load<Floats>(queries + head * job.query_floats() + at);
            constant = fma(query, channels(0, at), constant);
            store(stepped + head * stride + at, query * channels(1, at));
        }
        stepped[head * stride + padded] = sum_lanes(constant)[0];
    }
    const int groups = ceil_div(sparse_index.tokens, sparse_index.group);
    int32_t* chosen = reinterpret_cast<int32_t*>(spare + sparse_index.index_stride());
    int32_t* tokens = chosen + sparse_index.index_stride() + kPageSlots;
    estimate_groups(job, stepped, stride, groups, estimates, spare);
    int count = 0;
    for (int i = 0, found = choose_groups(estimates, groups, std::min(sparse_index.chosen_groups, groups), chosen);
         i < found; ++i)
        for (int token = chosen[i] * sparse_index.group;
             token < std::min((chosen[i] + 1) * sparse_index.group, sparse_index.tokens); ++token)
            tokens[count++] = token;
    if (!count) return;
    (sparse_index.bits == 16  ? attend_rows<16>
     : sparse_index.bits == 8 ? attend_rows<8>
                              : attend_rows<4>)(job, stepped, stride, tokens, count, sums, first_row);
    for (int row = first_row; row < first_row + heads; ++row) {
        const Floats total = sum_lanes(load<Floats>(sums.total(row)));
        for (int at = 0; at < padded; at += kLanes)
            store(sums.mix(row) + at, fma(load<Floats>(sums.mix(row) + at), channels(3, at), channels(2, at) * total));
    }
}

}  // namespace taut

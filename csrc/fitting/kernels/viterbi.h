// Finds the codes of a ring of weights in a bit-shift trellis, by Viterbi's algorithm.
// A ring has no start. As in QTIP (Tseng et al., 2024), a short search across the seam chooses the state there, and the
// whole ring is then searched from that state back to it.
// Speed:  each lane has a ring of its own. Costs are integers whose low bits name the branch, so a branch takes one
//         addition and one minimum.
// Twin:   taut.fit.reference.search_rings.
#pragma once

#include "fitting/contract.h"
#include "simd/simd.h"

namespace taut {

// Each weight adds kBits to the stream. A window has its weight's own code in its lowest bits.
template <int kBits>
class RingSearch {
   public:
    RingSearch(const TrellisCode& code, uint8_t* decisions) : code_(code), decisions_(decisions) {
        const auto [least, most] = std::minmax_element(code.levels, code.levels + kWindows);
        const auto [below, above] = std::minmax_element(code.plain, code.plain + code.plain_count);
        lowest_sum_ = *least, sums_ = *most - *least + 1;
        lowest_ = *least + *below - kMargin, highest_ = *most + *above + kMargin;
        factor_ = 2896 / (highest_ - lowest_);  // A squared distance then stays below 2^23.
        for (int at = 0; at < kWindows; ++at) {
            const int middle = at >> 2 * kBits, newest = at >> kBits & kCodeMask, oldest = at & kCodeMask;
            cost_offsets_[at] = sizeof(Ints) * (code.levels[oldest | middle << kBits | newest << kStateBits] - *least);
        }
    }

    // Replaces the targets by their levels.
    void run(Floats (&targets)[kRingWeights], uint8_t (&codes)[kRingWeights][kLanes]) {
        std::fill_n(metrics_[0], kStates, Ints{});
        for (int at = -kOverlap; at < kOverlap; ++at)
            advance(targets[at & (kRingWeights - 1)], (at + kOverlap) & 1, at);
        Ints least = metrics_[0][0], states{};
        for (int state = 1; state < kStates; ++state)
            states = metrics_[0][state] < least ? state + Ints{} : states, least = min(metrics_[0][state], least);
        int ends[kLanes];
        store(ends, states);
        for (int at = kOverlap - 1; at >= 0; --at)
            for (int lane = 0; lane < kLanes; ++lane) ends[lane] = window_before(ends[lane], at, lane) % kStates;

        states = load<Ints>(ends);
        for (int state = 0; state < kStates; ++state) metrics_[0][state] = states == state ? Ints{} : kFar + Ints{};
        for (int at = 0; at < kRingWeights; ++at) advance(targets[at], at & 1, at);
        for (int at = kRingWeights - 1; at >= 0; --at) {
            float sums[kLanes];
            int32_t own[kLanes];
            for (int lane = 0; lane < kLanes; ++lane) {
                const unsigned window = window_before(ends[lane], at, lane);
                ends[lane] = window % kStates, own[lane] = window & kCodeMask, sums[lane] = code_.levels[window];
            }
            store_i8(codes[at], load<Ints>(own) | add_plain_bits(targets[at], load<Floats>(sums)) << kBits);
        }
    }

   private:
    static constexpr int kStateBits = window_bits(kBits) - kBits, kStates = 1 << kStateBits,
                         kWindows = kStates << kBits;
    static constexpr int kCodes = 1 << kBits, kCodeMask = kCodes - 1, kMiddles = kStates / kCodes;
    // The first search covers this many weights on each side of the seam. Twice as many gain under 1%.
    static constexpr int kOverlap = kBits < 4 ? 32 : 16;
    static constexpr int kMargin = 8, kFar = 1 << 30;

    unsigned window_before(unsigned state, int at, int lane) const {
        return state << kBits | decisions_[(at * kStates + state) * kLanes + lane];
    }

    // Replaces the target by the nearest level that plain bits can make of `sum`, and returns those bits.
    Ints add_plain_bits(Floats& target, Floats sum) const {
        Floats best = sum + float(code_.plain[0]);
        Ints bits{};
        for (int choice = 1; choice < code_.plain_count; ++choice) {
            const Floats level = sum + float(code_.plain[choice]);
            const Ints is_nearer = abs(target - level) < abs(target - best);
            best = is_nearer ? level : best, bits = is_nearer ? choice + Ints{} : bits;
        }
        target = best;
        return bits;
    }

    // Many windows have the same level, so each level's cost is computed once.
    template <int kChoices>
    TAUT_INLINE void find_costs(Floats target) {
        const Floats inside = min(max(target, splat(lowest_)), splat(highest_)), step = splat(factor_);
        Floats distances[kChoices];
        TAUT_UNROLL for (int choice = 0; choice < kChoices; ++choice) distances[choice] =
            (inside - float(lowest_sum_ + code_.plain[choice])) * step;
        Floats passed{};
        _Pragma("GCC unroll 4") for (int sum = 0, sums = sums_; sum < sums; ++sum, passed += 1) {
            Floats least;
            TAUT_UNROLL for (int choice = 0; choice < kChoices; ++choice) {
                const Floats distance = fma(passed, -step, distances[choice]);
                const Floats cost = fma(distance, distance, splat(0x1p23f));
                least = choice ? min(cost, least) : cost;
            }
            costs_[sum] = Ints(least) & (0x7fffff & ~kCodeMask);
        }
    }

    // No path is traced back through a negative `at`.
    __attribute__((noinline)) void advance(Floats target, int side, int at) {
        if (kBits < 4 || code_.plain_count == 1)
            find_costs<1>(target);
        else
            code_.plain_count == 2 ? find_costs<2>(target) : find_costs<4>(target);
        const uint8_t* const costs = reinterpret_cast<const uint8_t*>(costs_);
        const uint16_t* offsets = cost_offsets_;
        for (int middle = 0; middle < kMiddles; ++middle) {
            Ints before[kCodes];
            TAUT_UNROLL for (int oldest = 0; oldest < kCodes; ++oldest) before[oldest] =
                (metrics_[side][middle * kCodes + oldest] & ~kCodeMask) | oldest;
            _Pragma("GCC unroll 4") for (int newest = 0; newest < kCodes; ++newest, offsets += kCodes) {
                Ints least = before[0] + load<Ints>(costs + offsets[0]);
                TAUT_UNROLL for (int oldest = 1; oldest < kCodes; ++oldest) least =
                    min(least, before[oldest] + load<Ints>(costs + offsets[oldest]));
                metrics_[!side][newest * kMiddles + middle] = least;
            }
        }
        if (at < 0) return;
        uint8_t* const decisions = decisions_ + at * kStates * kLanes;
        _Pragma("GCC unroll 4") for (int state = 0; state < kStates; ++state)
            store_i8(decisions + state * kLanes, metrics_[!side][state] & kCodeMask);
    }

    Ints metrics_[2][kStates], costs_[256];
    uint16_t cost_offsets_[kWindows];  // They are in the order in which `advance` meets the windows.
    const TrellisCode code_;
    uint8_t* const decisions_;  // [weight][state][lane] has the code that the best path to the state has dropped.
    int lowest_sum_, sums_;
    float lowest_, highest_, factor_;
};

}  // namespace taut

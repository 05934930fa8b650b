// Runs GPTQ's error feedback: each weight is rounded after the errors of the earlier ones have moved it.
// Every candidate scale of a group is run through that whole loop, and the one with the least loss is kept.
// Speed:  outputs are independent, so they fill the lanes; arrays here are [visit][kPanelOutputs].
// Twin:   taut.fit.reference.search_codes.
#pragma once

#include "fitting/kernels/feedback.h"

namespace taut {

static_assert(kPanelOutputs == kPanelWidth);

class PanelRounder {
   public:
    PanelRounder(const Rounding& job, int first, float* scratch)
        : job_(job),
          first_(first),
          outputs_(std::min(kPanelOutputs, job.outputs - first)),
          originals_(scratch),
          targets_(originals_ + kMaxGroup * kPanelOutputs),
          codes_(targets_ + kMaxGroup * kPanelOutputs),
          errors_(codes_ + kMaxGroup * kPanelOutputs),
          lowest_(job.levels[0]),
          highest_(job.levels[job.level_count - 1]),
          consecutive_(highest_ - lowest_ == job.level_count - 1) {
        const int count = std::min(job.level_count, kTableLevels);
        std::copy_n(job.levels, count, table_);
        for (int code = 1; code < kTableLevels; ++code)
            boundaries_[code - 1] = splat(code < count ? table_[code - 1] + table_[code] : __builtin_inff());
    }

    void run() {
        for (start_ = 0; start_ < job_.inputs; start_ += size_) {
            int group = job_.order[start_] / job_.group;
            size_ = std::min(job_.group, job_.inputs - group * job_.group);
            gather();
            if (job_.feedback) absorb_errors(targets_, size_, feedback(0, 0), job_.inputs, errors_, start_);
            for (int lane = 0; lane < kPanelOutputs; lane += kBlockFloats) round_block(lane, group);
            scatter();
        }
    }

   private:
    static constexpr int kTableLevels = 16, kVisitedTogether = 4;
    using Block = Floats[kBlockVectors];
    struct Choice {
        Block scales, offsets;  // A weight is scale * level - offset.
    };

    void gather() {
        for (int output = 0; output < kPanelOutputs; ++output) {
            const float* row = job_.weights + size_t(first_ + std::min(output, outputs_ - 1)) * job_.inputs;
            for (int j = 0; j < size_; ++j) originals_[j * kPanelOutputs + output] = row[job_.order[start_ + j]];
        }
        std::copy_n(originals_, size_ * kPanelOutputs, targets_);
    }

    void scatter() {
        for (int output = 0; output < outputs_; ++output) {
            uint8_t* codes = job_.codes + size_t(first_ + output) * job_.inputs;
            for (int j = 0; j < size_; ++j) codes[job_.order[start_ + j]] = uint8_t(codes_[j * kPanelOutputs + output]);
        }
    }

    const float* feedback(int j, int earlier) const {
        return job_.feedback + size_t(start_ + j) * job_.inputs + earlier;
    }

    // Visits the group's columns; choose(j, v, target) returns the value that stands for the target. A few columns take
    // the earlier errors together, since one alone would wait for each sum. The terms still come in rising order.
    template <class Choose>
    TAUT_INLINE void visit_columns(int lane, Choose choose) {
        int j = 0;
        for (; j + kVisitedTogether <= size_; j += kVisitedTogether) visit_some<kVisitedTogether>(j, lane, choose);
        for (; j < size_; ++j) visit_some<1>(j, lane, choose);
    }

    template <int kCount, class Choose>
    TAUT_INLINE void visit_some(int first, int lane, Choose choose) {
        float* errors = errors_ + size_t(start_) * kPanelOutputs;
        auto at = [&](int j, int v) { return j * kPanelOutputs + lane + v * kLanes; };
        Floats sums[kCount][kBlockVectors];
        TAUT_UNROLL for (int r = 0; r < kCount; ++r) {
            TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) sums[r][v] = load<Floats>(targets_ + at(first + r, v));
        }
        const float* mixing = job_.feedback ? feedback(first, start_) : nullptr;
        const size_t stride = job_.inputs;
        if (mixing)
            accumulate(sums, mixing, stride, first, [&](int i, int v) { return load<Floats>(errors + at(i, v)); });
        TAUT_UNROLL for (int r = 0; r < kCount; ++r) {
            const int j = first + r;
            TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
                const Floats error = load<Floats>(originals_ + at(j, v)) - choose(j, v, sums[r][v]);
                store(errors + at(j, v), error);
                if (!mixing) continue;
                TAUT_UNROLL for (int later = r + 1; later < kCount; ++later) sums[later][v] =
                    fma(splat(mixing[later * stride + j]), error, sums[later][v]);
            }
        }
    }

    // Counts the boundaries below a value, among kCount from `first`. The sum is a tree, so that nothing waits.
    template <int kCount>
    TAUT_INLINE Ints minus_boundaries_below(Floats twice, int first) const {
        if constexpr (kCount == 1)
            return twice > boundaries_[first];
        else
            return minus_boundaries_below<kCount / 2>(twice, first) +
                   minus_boundaries_below<kCount - kCount / 2>(twice, first + kCount / 2);
    }

    // Returns the nearest level, or with kCode its number.
    template <bool kCode>
    TAUT_INLINE Floats nearest(Floats value) const {
        if (consecutive_) {
            Floats level = round_nearest(min(max(value, splat(lowest_)), splat(highest_)));
            return kCode ? level - lowest_ : level;
        }
        const Ints code = -(job_.level_count <= 8 ? minus_boundaries_below<7>(value + value, 0)
                                                  : minus_boundaries_below<kTableLevels - 1>(value + value, 0));
        return kCode ? to_floats(code) : look_up_floats(table_, Words(code));
    }

    template <bool kKeepCodes>
    TAUT_INLINE void round_with(int lane, const Choice& choice, Block& losses) {
        Block inverses;
        TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
            inverses[v] = choice.scales[v] == 0 ? Floats{} : 1 / choice.scales[v];
            losses[v] = Floats{};
        }
        visit_columns(lane, [&](int j, int v, Floats target) {
            const Floats scaled = (target + choice.offsets[v]) * inverses[v];
            const Floats value = nearest<false>(scaled) * choice.scales[v] - choice.offsets[v], miss = target - value;
            losses[v] = fma(miss * miss, splat(job_.importance[start_ + j]), losses[v]);
            if (kKeepCodes) store(codes_ + j * kPanelOutputs + lane + v * kLanes, nearest<true>(scaled));
            return value;
        });
    }

    size_t place_of(int lane, int group) const {
        return size_t(first_ + std::min(lane, outputs_ - 1)) * ceil_div(job_.inputs, job_.group) + group;
    }

    Floats in_steps(Floats value, Floats step, int least) const {
        return round_nearest(min(max(step == 0 ? Floats{} : value / step, splat(least)), splat(job_.most_steps))) *
               step;
    }

    Floats as_stored(Floats scale) const {
        if (job_.plain) scale = Floats((Words(abs(scale)) + 0x8000u) & 0xffff0000u);
        const Floats most = splat(job_.plain ? 65280 : 65504);
        uint16_t halves[kLanes];
        store_f16(halves, min(max(scale, -most), most));
        return load_f16(halves);
    }

    void round_block(int lane, int group) {
        Block lows = {}, highs = {}, least, losses;
        visit_columns(lane, [&](int, int v, Floats target) {
            lows[v] = min(target, lows[v]), highs[v] = max(target, highs[v]);
            return target;
        });
        Choice steps{}, best{}, tried{};
        for (int at = 0; job_.scale_steps && at < kBlockFloats; ++at) {
            const size_t place = place_of(lane + at, group);
            steps.scales[at / kLanes][at % kLanes] = job_.scale_steps[place];
            if (job_.offset_steps) steps.offsets[at / kLanes][at % kLanes] = job_.offset_steps[place];
        }
        for (Floats& loss : least) loss = splat(__builtin_inff());
        for (int candidate = 0; candidate < job_.factor_count; ++candidate) {
            for (int v = 0; v < kBlockVectors; ++v) {
                if (job_.offset_steps) {
                    const float* shares = job_.factors + 2 * candidate;
                    tried.offsets[v] = in_steps(-lows[v] * shares[0], steps.offsets[v], 0);
                    const Floats scale = (highs[v] * shares[1] + tried.offsets[v]) / job_.levels[job_.level_count - 1];
                    tried.scales[v] = in_steps(scale, steps.scales[v], 0);
                    continue;
                }
                const Floats scale = (-lows[v] > highs[v] ? lows[v] : highs[v]) * job_.factors[candidate];
                tried.scales[v] =
                    job_.scale_steps ? in_steps(scale, steps.scales[v], -job_.most_steps) : as_stored(scale);
            }
            round_with<false>(lane, tried, losses);
            for (int v = 0; v < kBlockVectors; ++v) {
                best.scales[v] = losses[v] < least[v] ? tried.scales[v] : best.scales[v];
                best.offsets[v] = losses[v] < least[v] ? tried.offsets[v] : best.offsets[v];
                least[v] = min(losses[v], least[v]);
            }
        }
        round_with<true>(lane, best, losses);
        for (int at = 0; at < kBlockFloats && lane + at < outputs_; ++at) {
            job_.scales[place_of(lane + at, group)] = best.scales[at / kLanes][at % kLanes];
            job_.offsets[place_of(lane + at, group)] = best.offsets[at / kLanes][at % kLanes];
        }
    }

    const Rounding job_;
    const int first_, outputs_;
    float *const originals_, *const targets_, *const codes_, *const errors_;
    const float lowest_, highest_;
    const bool consecutive_;
    alignas(64) float table_[kTableLevels] = {};
    Floats boundaries_[kTableLevels - 1];  // Each is twice the midpoint of two levels.
    int start_ = 0, size_ = 0;
};

inline void round_panel(const Rounding& job, int first, float* scratch) { PanelRounder(job, first, scratch).run(); }

}  // namespace taut

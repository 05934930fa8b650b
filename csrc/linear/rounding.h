// Chooses codes with error feedback: each weight is rounded after the errors of the earlier ones have moved it.
// Every candidate scale of a group is run through that whole loop, and the one with the least loss is kept.
// Speed:  outputs are independent, so they fill the lanes; arrays here are [visit][kPanelOutputs].
// Twin:   taut.fit.reference.round_columns.
#pragma once

#include "linear/blocks.h"

namespace taut {

class PanelRounder {
   public:
    PanelRounder(const Rounding& job, int first, float* scratch)
        : job_(job),
          first_(first),
          outputs_(std::min(kPanelOutputs, job.outputs - first)),
          originals_(scratch),
          targets_(originals_ + kMaxGroup * kPanelOutputs),
          codes_(targets_ + kMaxGroup * kPanelOutputs),
          errors_(codes_ + kMaxGroup * kPanelOutputs) {}

    void run() {
        for (start_ = 0; start_ < job_.inputs; start_ += size_) {
            int group = job_.order[start_] / job_.group;
            size_ = std::min(job_.group, job_.inputs - group * job_.group);
            gather();
            if (job_.feedback) absorb_earlier_errors();
            float scales[kPanelOutputs];
            for (int lane = 0; lane < kPanelOutputs; lane += kBlockFloats) round_block(lane, scales + lane);
            scatter(group, scales);
        }
    }

   private:
    using Block = Floats[kBlockVectors];

    void gather() {
        for (int output = 0; output < kPanelOutputs; ++output) {
            const float* row = job_.weights + size_t(first_ + std::min(output, outputs_ - 1)) * job_.inputs;
            for (int j = 0; j < size_; ++j) originals_[j * kPanelOutputs + output] = row[job_.order[start_ + j]];
        }
        std::copy_n(originals_, size_ * kPanelOutputs, targets_);
    }

    void scatter(int group, const float* scales) {
        for (int output = 0; output < outputs_; ++output) {
            size_t row = first_ + output;
            job_.scales[row * ceil_div(job_.inputs, job_.group) + group] = scales[output];
            uint8_t* codes = job_.codes + row * job_.inputs;
            for (int j = 0; j < size_; ++j) codes[job_.order[start_ + j]] = uint8_t(codes_[j * kPanelOutputs + output]);
        }
    }

    const float* feedback(int j, int earlier) const {
        return job_.feedback + size_t(start_ + j) * job_.inputs + earlier;
    }

    void absorb_earlier_errors() {
        constexpr int kDepth = 128;
        for (int earlier = 0; earlier < start_; earlier += kDepth)
            for_row_blocks(size_, [&](int j, auto count) {
                for (int row = 0; row < count; ++row)
                    for (int at = 0; at < kDepth; at += 16) prefetch_to_l2(feedback(j + row, earlier + kDepth + at));
                accumulate_panel<count>(targets_ + j * kPanelOutputs, feedback(j, earlier), job_.inputs,
                                        std::min(kDepth, start_ - earlier), errors_ + size_t(earlier) * kPanelOutputs);
            });
    }

    // Visits the group's columns; choose(j, v, target) returns the value that stands for the target.
    template <class Choose>
    TAUT_INLINE void sweep(int lane, Choose choose) {
        float* errors = errors_ + size_t(start_) * kPanelOutputs;
        auto at = [&](int j, int v) { return j * kPanelOutputs + lane + v * kLanes; };
        for (int j = 0; j < size_; ++j) {
            Floats target[1][kBlockVectors];
            TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) target[0][v] = load<Floats>(targets_ + at(j, v));
            if (job_.feedback)
                accumulate(target, feedback(j, start_), 0, j,
                           [&](int i, int v) { return load<Floats>(errors + at(i, v)); });
            TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
                store(errors + at(j, v), load<Floats>(originals_ + at(j, v)) - choose(j, v, target[0][v]));
            }
        }
    }

    // The nearest level, or with kCode its number.
    template <bool kCode>
    TAUT_INLINE Floats nearest(Floats value) const {
        const float* levels = job_.levels;
        if (job_.level_count > 16) {
            Floats level = round_nearest(min(max(value, splat(levels[0])), splat(levels[job_.level_count - 1])));
            return kCode ? level - levels[0] : level;
        }
        Floats found = splat(kCode ? 0 : levels[0]), twice = value + value;
        for (int code = 1; code < job_.level_count; ++code)
            found = twice > splat(levels[code - 1] + levels[code]) ? splat(kCode ? code : levels[code]) : found;
        return found;
    }

    template <bool kKeepCodes>
    TAUT_INLINE void round_with(int lane, const Block& scales, Block& losses) {
        Block inverses;
        TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
            inverses[v] = scales[v] == 0 ? Floats{} : 1 / scales[v];
            losses[v] = Floats{};
        }
        sweep(lane, [&](int j, int v, Floats target) {
            Floats scaled = target * inverses[v], value = nearest<false>(scaled) * scales[v], miss = target - value;
            losses[v] = fma(miss * miss, splat(job_.importance[start_ + j]), losses[v]);
            if (kKeepCodes) store(codes_ + j * kPanelOutputs + lane + v * kLanes, nearest<true>(scaled));
            return value;
        });
    }

    void round_block(int lane, float* chosen) {
        Block peaks = {}, best = {}, least, losses;
        sweep(lane, [&](int, int v, Floats target) {
            peaks[v] = abs(target) > abs(peaks[v]) ? target : peaks[v];
            return target;
        });
        for (Floats& loss : least) loss = splat(__builtin_inff());
        for (int candidate = 0; candidate < job_.factor_count; ++candidate) {
            Block scales;
            for (int v = 0; v < kBlockVectors; ++v) {
                uint16_t halves[kLanes];
                store_f16(halves, min(max(peaks[v] * job_.factors[candidate], splat(-65504)), splat(65504)));
                scales[v] = load_f16(halves);
            }
            round_with<false>(lane, scales, losses);
            for (int v = 0; v < kBlockVectors; ++v) {
                best[v] = losses[v] < least[v] ? scales[v] : best[v];
                least[v] = min(losses[v], least[v]);
            }
        }
        round_with<true>(lane, best, losses);
        std::memcpy(chosen, best, sizeof best);
    }

    const Rounding job_;
    const int first_, outputs_;
    float *const originals_, *const targets_, *const codes_, *const errors_;
    int start_ = 0, size_ = 0;
};

inline void round_panel(const Rounding& job, int first, float* scratch) { PanelRounder(job, first, scratch).run(); }

}  // namespace taut

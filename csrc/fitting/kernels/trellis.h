// Runs GPTQ's error feedback with trellis codes. A ring spans 16 columns of 4 outputs, so those columns are rounded
// together, toward the values that cancel the errors of all earlier ones.
// Speed:  arrays here are [visit][kPanelOutputs], with the outputs ordered so that a lane holds one ring.
// Twin:   taut.fit.reference.search_trellis.
#pragma once

#include "fitting/kernels/feedback.h"
#include "fitting/kernels/viterbi.h"

namespace taut {

// Stands in for the search at 8 bits, where each weight is rounded on its own.
struct NearestBytes {
    void run(Floats (&targets)[kRingWeights], uint8_t (&codes)[kRingWeights][kLanes]) {
        for (int at = 0; at < kRingWeights; ++at) {
            targets[at] = round_nearest(min(max(targets[at], splat(-127)), splat(127)));
            store_i8(codes[at], round_to_ints(targets[at]));
            for (uint8_t& code : codes[at]) code ^= 128;
        }
    }
};

class TrellisRounder {
   public:
    TrellisRounder(const TrellisRounding& job, int first, float* scratch)
        : job_(job),
          first_(first),
          originals_(scratch),
          targets_(originals_ + kMaxGroup * kPanelOutputs),
          errors_(targets_ + kMaxGroup * kPanelOutputs) {}

    void run(auto& search) {
        for (start_ = 0; start_ < job_.inputs; start_ += kSpan) {
            const int size = std::min(kSpan, job_.inputs - start_);
            gather(size);
            absorb(0, size, 0, start_);
            for (int first = 0; first < size; first += kRingInputs) {
                absorb(first, kRingInputs, start_, start_ + first);
                follow_unrounded(first);
                for (int ring = 0; ring < kRings; ring += kLanes) round_rings(search, first, ring);
            }
        }
    }

   private:
    static constexpr int kSpan = 128, kRingOutputs = kRingWeights / kRingInputs, kRings = kPanelOutputs / kRingOutputs;

    void gather(int size) {
        for (int output = 0; output < kPanelOutputs; ++output) {
            const float* row = job_.weights + size_t(first_ + output) * job_.inputs;
            float* column = originals_ + output % kRingOutputs * kRings + output / kRingOutputs;
            for (int j = 0; j < size; ++j) column[j * kPanelOutputs] = row[job_.order[start_ + j]];
        }
        std::copy_n(originals_, size * kPanelOutputs, targets_);
    }

    const float* feedback(int j, int earlier) const {
        return job_.feedback + size_t(start_ + j) * job_.inputs + earlier;
    }

    // Moves `count` targets from `first` on by the errors of the visits from `begin` to `end`.
    void absorb(int first, int count, int begin, int end) {
        if (!job_.feedback) return;
        absorb_errors(targets_ + first * kPanelOutputs, count, feedback(first, begin), job_.inputs,
                      errors_ + size_t(begin) * kPanelOutputs, end - begin);
    }

    // Passes on the errors that a ring's columns would have if each took its target exactly.
    void follow_unrounded(int first) {
        for (int j = first; job_.feedback && j < first + kRingInputs; ++j) {
            accumulate_panel<1>(targets_ + j * kPanelOutputs, feedback(j, start_ + first), job_.inputs, j - first,
                                errors_ + size_t(start_ + first) * kPanelOutputs);
            for (int at = j * kPanelOutputs; at < (j + 1) * kPanelOutputs; at += kLanes)
                keep_error(at, load<Floats>(targets_ + at));
        }
    }

    void keep_error(int at, Floats value) {
        store(errors_ + size_t(start_) * kPanelOutputs + at, load<Floats>(originals_ + at) - value);
    }

    void round_rings(auto& search, int first, int ring) {
        // A ring passes through the even visits of an output, then its odd ones, and then goes on to the next output.
        auto visit_of = [&](int place) { return first + place % 8 * 2 + place / 8 % 2; };
        auto at = [&](int place) { return visit_of(place) * kPanelOutputs + place / kRingInputs * kRings + ring; };
        Floats values[kRingWeights];
        uint8_t codes[kRingWeights][kLanes];
        for (int place = 0; place < kRingWeights; ++place) values[place] = load<Floats>(targets_ + at(place));
        search.run(values, codes);
        for (int place = 0; place < kRingWeights; ++place) keep_error(at(place), values[place]);
        for (int lane = 0; lane < kLanes; ++lane)
            for (int place = 0; place < kRingWeights; ++place) {
                const size_t output = first_ + (ring + lane) * kRingOutputs + place / kRingInputs;
                job_.codes[output * job_.inputs + job_.order[start_ + visit_of(place)]] = codes[place][lane];
            }
    }

    const TrellisRounding job_;
    const int first_;
    float *const originals_, *const targets_, *const errors_;
    int start_ = 0;
};

inline void round_trellis_panel(const TrellisRounding& job, int first, const TrellisCode& code, float* scratch) {
    TrellisRounder rounder(job, first, scratch + kDecisionFloats);
    if (NearestBytes nearest; code.bits == 8) return rounder.run(nearest);
    with_constant<4, 2>(code.bits, [&](auto bits) {
        RingSearch<bits> search(code, reinterpret_cast<uint8_t*>(scratch));
        rounder.run(search);
    });
}

}  // namespace taut

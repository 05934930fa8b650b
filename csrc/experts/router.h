// Turns one row of a router's logits into its choice of experts and their shares.
// Twin:   mixing_function in taut.kernels.torch_steps.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/record.h"

namespace taut {

constexpr int kMaxExperts = 1024;

// taut.graph.plan.RouterRule explains the fields.
class RouterRule {
   public:
    RouterRule(const Record& record, int count)
        : count_(count),
          chosen_(record.integer("chosen", 1, std::min(count, kMaxExperts))),
          groups_(record.integer("groups", 1, count)),
          chosen_groups_(record.integer("chosen_groups", 1, groups_)),
          sigmoid_(record.flag("sigmoid")),
          normalized_(record.flag("normalized")),
          factors_(record.array<float>("factors", count)),
          selection_bias_(record.optional_array<float>("selection_bias", count)) {
        require(count <= kMaxExperts, "a mixture has too many experts");
        require(count % groups_ == 0 && chosen_ <= count / groups_ * chosen_groups_, "the groups hold the choice");
        require(!has_groups() || count / groups_ >= 2, "a group has at least two experts");
    }

    int chosen() const { return chosen_; }

    // A NaN logit makes every share NaN, but the chosen experts still exist.
    void choose(const float* logits, int* experts, float* shares) const {
        float scores[kMaxExperts], ranks[kMaxExperts];
        const float peak = *std::max_element(logits, logits + count_);
        float all = 0, taken = 0;
        for (int expert = 0; expert < count_; ++expert)
            all += scores[expert] = sigmoid_ ? 1 / (1 + std::exp(-logits[expert])) : std::exp(logits[expert] - peak);
        const float divisor = sigmoid_ && !std::isnan(all) ? 1 : all;

        std::copy_n(logits, count_, ranks);
        if (selection_bias_ || has_groups())
            for (int expert = 0; expert < count_; ++expert)
                ranks[expert] = scores[expert] / divisor + (selection_bias_ ? selection_bias_[expert] : 0);
        if (has_groups()) close_groups(ranks);
        for (int rank = 0; rank < chosen_; ++rank)
            taken += shares[rank] = scores[experts[rank] = take_best(ranks, count_)];
        for (int rank = 0; rank < chosen_; ++rank)
            shares[rank] =
                shares[rank] / (normalized_ && !std::isnan(all) ? taken + 1e-20f : divisor) * factors_[experts[rank]];
    }

   private:
    bool has_groups() const { return chosen_groups_ < groups_; }

    static int take_best(float* values, int count) {
        const int best = int(std::max_element(values, values + count) - values);
        values[best] = -INFINITY;
        return best;
    }

    void close_groups(float* ranks) const {
        const int size = count_ / groups_;
        float worth[kMaxExperts];
        bool is_open[kMaxExperts] = {};
        for (int group = 0; group < groups_; ++group) {
            float first = -INFINITY, second = -INFINITY;
            for (const float rank : std::span(ranks + group * size, size))
                second = std::max(second, std::min(first, rank)), first = std::max(first, rank);
            worth[group] = first + second;
        }
        for (int rank = 0; rank < chosen_groups_; ++rank) is_open[take_best(worth, groups_)] = true;
        for (int group = 0; group < groups_; ++group)
            if (!is_open[group]) std::fill_n(ranks + group * size, size, -INFINITY);
    }

    int count_, chosen_, groups_, chosen_groups_;
    bool sigmoid_, normalized_;
    const float *factors_, *selection_bias_;
};

}  // namespace taut

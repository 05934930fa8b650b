// Runs gated DeltaNet and Mamba-2 in chunks. Let S be a head's matrix before the chunk, g[i] the product of the decays
// up to token i, and d[i][j] the product of those after token j. Then
//
//   u[i] = step[i] * x[i]                                                                in a state space
//   u[i] = beta[i] * (v[i] - g[i] * k[i] @ S - sum over j < i of d[i][j] * (k[i] . k[j]) * u[j])   by the delta rule
//   y[i] = g[i] * q[i] @ S + sum over j <= i of d[i][j] * (q[i] . k[j]) * u[j]
//
// and a chunk closes with S = g[last] * S + sum over j of outer(k[j], d[last][j] * u[j]).
// Decays are only multiplied, never divided, so strong ones lose no precision.
// Speed:  prefill is bound by the products with S. Decode reads S once, and writes it once in a chunk.
// Twin:   taut.graph.recurrent gives the recurrences.
#pragma once

#include "recurrent/kernels/panels.h"
#include "simd/flush.h"

namespace taut {
namespace {

static_assert(kChunk == kPanel, "A chunk's keys, transposed, are one panel.");

// Returns log(1 + exp(x)). With s = e / (2 + e), log(1 + e) is 2 * (s + s^3 / 3 + s^5 / 5 + ...), and s <= 1 / 3.
TAUT_INLINE Floats softplus(Floats x) {
    const Floats e = exp2(abs(x) * -kLog2E), s = e / (2 + e), square = s * s;
    Floats series = splat(2.f / 13);
    TAUT_UNROLL for (int odd = 11; odd > 0; odd -= 2) series = fma(series, square, splat(2.f / odd));
    return fma(series, s, max(Floats{}, x));
}

TAUT_INLINE void prefetch_floats(const float* from, int count) {
    for (int at = 0; at < count; at += kLineFloats) prefetch_to_l2(from + at);
}

// Copies a query or a key. The delta rule also scales it to this length.
TAUT_INLINE void copy_scaled(const Scan& job, const float* from, float* to, float length) {
    const int size = job.key_size;
    Floats factor = splat(1);
    if (job.is_delta_rule) {
        Floats squares{};
        for (int at = 0; at < size; at += kLanes) {
            const Floats x = load_some(from + at, size - at);
            squares = fma(x, x, squares);
        }
        factor = length / sqrt(sum_lanes(squares) + 1e-6f);
    }
    for (int at = 0; at < size; at += kLanes) store_some(to + at, load_some(from + at, size - at) * factor, size - at);
}

// Holds the tokens of a stretch that fall in one chunk, for the heads of one group. They take the places from `held` to
// `end`, and the open chunk's rows fill the places before them.
template <bool kDeltaRule>
class Chunk {
   public:
    Chunk(const Scan& job, const Stretch& stretch, const ScanRows& rows, int group, int first_row, float* scratch)
        : held((stretch.position + first_row) % kChunk),
          end(std::min(kChunk, held + stretch.tokens - first_row)),
          job_(job),
          stretch_(stretch),
          rows_(rows),
          key_at_(group * job.key_size),
          to_row_(first_row - held),
          count_(end - held),
          panels_(job.padded() / kPanel) {
        const int key_stride = round_up(job.key_size, kPanel), product_rows = (1 + kDeltaRule) * count_;
        factors_ = {scratch, size_t(key_stride)};
        keys_ = {factors_[2 * kChunk], job.key_size};
        products_ = {keys_.data + kChunk * key_stride, product_rows};
        updates_ = {products_.data + 2 * kChunk * job.padded(), kChunk};
    }

    void run(int first_head, int heads) {
        read_queries_and_keys();
        for (int head = first_head; head < first_head + heads; ++head) {
            const Panels matrix{stretch_.carried + head * job_.matrix_floats(), job_.key_size};
            prefetch_open_rows(head, head == first_head);
            multiply(products_, factors_, matrix, panels_);
            if (head == first_head) score();
            read_gates(head);
            for (int place = 0; place < held; ++place) move_update<false>(head, place);
            for_panel_blocks<kWidePanels>(panels_, [&](int panel, auto count) { mix<count>(head, panel); });
            if (end == kChunk) {
                close(matrix, head, head == first_head);
                continue;
            }
            for (int place = held; place < end; ++place) {
                move_update<true>(head, place);
                stretch_.open[place][job_.decay_at(head)] = decays_[place];
            }
        }
    }

    const int held, end;

   private:
    void read_queries_and_keys() {
        const float query_length = 1 / __builtin_sqrtf(float(job_.key_size));
        for (int token = 0; token < count_; ++token) {
            const int row = to_row_ + held + token;
            copy_scaled(job_, rows_.queries[row] + key_at_, factors_[token], query_length);
            copy_scaled(job_, rows_.keys[row] + key_at_, factors_[count_ + token], 1);
        }
    }

    // The open chunk's rows lie far apart. They arrive while the matrix is read.
    TAUT_INLINE void prefetch_open_rows(int head, bool with_keys) const {
        for (int place = 0; place < std::min(held + 1, kChunk - 1); ++place) {
            const float* row = stretch_.open[place];
            if (with_keys) prefetch_floats(row + key_at_, job_.key_size);
            prefetch_floats(row + job_.update_at(head), job_.value_size);
            prefetch_to_l2(row + job_.decay_at(head));
        }
    }

    // Transposes the chunk's keys, and multiplies the factors by them. The places from `end` on get junk.
    void score() {
        const float* keys[kChunk];
        for (int place = 0; place < kChunk; ++place)
            keys[place] =
                place < held ? stretch_.open[place] + key_at_ : factors_[count_ + std::min(place, end - 1) - held];
        const int size = job_.key_size;
        float* transposed = keys_.data;
        for (int first = 0; first < end; first += kLanes) {
            for (int at = 0; at < size; at += kLanes) {
                Floats block[kLanes];
                TAUT_UNROLL for (int n = 0; n < kLanes; ++n) block[n] = load_some(keys[first + n] + at, size - at);
                transpose(block);
                TAUT_UNROLL for (int n = 0; n < kLanes; ++n) store(transposed + (at + n) * kChunk + first, block[n]);
            }
        }
        multiply({scores_[0], products_.rows}, factors_, keys_, 1);
    }

    // Computes a head's gates, and from them the weight of each earlier token in each new one.
    void read_gates(int head) {
        alignas(64) float steps[kChunk] = {}, strengths[kChunk] = {};
        for (int place = held; place < end; ++place) {
            steps[place] = rows_.steps[to_row_ + place][head];
            if (kDeltaRule) strengths[place] = rows_.strengths[to_row_ + place][head];
        }
        for (int at = held / kLanes * kLanes; at < end; at += kLanes) {
            Floats step = softplus(load<Floats>(steps + at) + job_.step_bias[head]);
            step = min(splat(job_.most_step), max(splat(job_.least_step), step));
            store(decays_ + at, exp2(step * (-job_.rates[head] * kLog2E)));
            store(gains_ + at, kDeltaRule ? job_.strength / (1 + exp2(load<Floats>(strengths + at) * -kLog2E)) : step);
        }
        for (int place = 0; place < held; ++place) decays_[place] = stretch_.open[place][job_.decay_at(head)];

        Floats since[kPanelVectors] = {};
        float total = 1;
        for (int place = 0; place < end; ++place) {
            totals_[place] = total *= decays_[place];
            TAUT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
                since[v] = lane_numbers() + v * kLanes == place ? splat(1) : since[v] * decays_[place];
                if (place < held) continue;
                auto weigh = [&](int row) { return since[v] * load<Floats>(scores_[row] + v * kLanes); };
                store(query_weights_[place] + v * kLanes, weigh(place - held));
                if (kDeltaRule) store(key_weights_[place] + v * kLanes, -weigh(count_ + place - held));
            }
        }
        TAUT_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(remaining_ + v * kLanes, since[v]);
    }

    template <bool kToOpenChunk>
    void move_update(int head, int place) {
        float* row = stretch_.open[place] + job_.update_at(head);
        for (int panel = 0; panel < panels_; ++panel) {
            float *stored = row + panel * kPanel, *working = updates_.at(panel, place);
            std::memcpy(kToOpenChunk ? stored : working, kToOpenChunk ? working : stored, kPanel * sizeof(float));
        }
    }

    // Computes u and y of each new token, in some panels.
    template <int kPanels>
    void mix(int head, int panel) {
        constexpr int kVectors = kPanels * kPanelVectors;
        const int column = head * job_.value_size + panel * kPanel, columns = job_.value_size - panel * kPanel;
        const Panels products = products_, updates = updates_;
        for (int place = held; place < end; ++place) {
            const float* values = rows_.values[to_row_ + place] + column;
            float* output = rows_.output[to_row_ + place] + column;
            const Floats total = splat(totals_[place]), gain = splat(gains_[place]);
            Floats u[kVectors], y[kVectors];
            TAUT_UNROLL for (int v = 0; v < kVectors; ++v) {
                u[v] = load_some(values + v * kLanes, columns - v * kLanes);
                y[v] = total * load<Floats>(products.vector(panel, place - held, v));
                if (kDeltaRule)
                    u[v] = fma(-total, load<Floats>(products.vector(panel, count_ + place - held, v)), u[v]);
                if (!kDeltaRule) y[v] = fma(splat(job_.skip[head]), u[v], y[v]);
            }
            for (int earlier = 0; earlier < place; ++earlier) {
                TAUT_UNROLL for (int v = 0; v < kVectors; ++v) {
                    const Floats update = load<Floats>(updates.vector(panel, earlier, v));
                    y[v] = fma(splat(query_weights_[place][earlier]), update, y[v]);
                    if (kDeltaRule) u[v] = fma(splat(key_weights_[place][earlier]), update, u[v]);
                }
            }
            const Floats own = splat(query_weights_[place][place]);
            TAUT_UNROLL for (int v = 0; v < kVectors; ++v) {
                u[v] *= gain;
                store(updates.vector(panel, place, v), u[v]);
                store_some(output + v * kLanes, fma(own, u[v], y[v]), columns - v * kLanes);
            }
        }
    }

    void close(Panels matrix, int head, bool with_keys) {
        const Panels updates = updates_;
        for (int place = 0; place < kChunk; ++place) {
            const float remaining = remaining_[place];
            for (int panel = 0; panel < panels_; ++panel) {
                TAUT_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
                    float* update = updates.vector(panel, place, v);
                    store(update, load<Floats>(update) * remaining);
                }
            }
        }
        // The next chunk's rows are fetched meanwhile, half a row for each block, so that nothing waits for them.
        const int next = to_row_ + kChunk, halves = 2 * std::min(kChunk, stretch_.tokens - next);
        int half = 0;
        multiply_blocks<true>(matrix, totals_[kChunk - 1], {keys_.data, kChunk}, updates, panels_, [&] {
            if (half >= halves) return;
            const int row = next + half / 2, is_second = half++ % 2;
            prefetch_floats((is_second ? rows_.output : rows_.values)[row] + head * job_.value_size, job_.value_size);
            if (with_keys) prefetch_floats((is_second ? rows_.keys : rows_.queries)[row] + key_at_, job_.key_size);
        });
    }

    const Scan& job_;
    const Stretch& stretch_;
    const ScanRows& rows_;
    const int key_at_, to_row_, count_, panels_;  // Adding to_row_ to a place gives its row in the stretch.
    Rows factors_;                                // These are the new queries, then the new keys.
    Panels keys_, products_, updates_;            // The products are those of the factors with the matrix.
    alignas(64) float scores_[2 * kChunk][kChunk], query_weights_[kChunk][kChunk], key_weights_[kChunk][kChunk];
    // For each place, these are a, the factor of u, g, and d[last].
    alignas(64) float decays_[kChunk], gains_[kChunk], totals_[kChunk], remaining_[kChunk];
};

void scan_heads(const Scan& job, const Stretch& stretch, const ScanRows& rows, int first_head, int heads,
                float* scratch) {
    [[maybe_unused]] const FlushToZero flush;  // Products of strong decays would be subnormal.
    if (stretch.position == 0)
        std::fill_n(stretch.carried + first_head * job.matrix_floats(), heads * job.matrix_floats(), 0.f);
    with_constant<1, 0>(job.is_delta_rule, [&](auto is_delta_rule) {
        for (int row = 0; row < stretch.tokens;) {
            Chunk<bool(is_delta_rule)> chunk(job, stretch, rows, first_head / (job.heads / job.groups), row, scratch);
            chunk.run(first_head, heads);
            row += chunk.end - chunk.held;
        }
    });
}

void keep_keys(const Scan& job, const Stretch& stretch, Rows keys) {
    [[maybe_unused]] const FlushToZero flush;  // The keys must get the same bits as in scan_heads.
    const int open = (stretch.position + stretch.tokens) % kChunk;
    for (int place = std::max(0, open - stretch.tokens); place < open; ++place)
        for (int at = 0; at < job.groups * job.key_size; at += job.key_size)
            copy_scaled(job, keys[stretch.tokens - open + place] + at, stretch.open[place] + at, 1);
}

}  // namespace
}  // namespace taut

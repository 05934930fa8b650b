// Computes causal attention over pages. RoPE, scores, softmax and values are fused, so no score matrix exists.
// Order:  a query meets the pages in rising order, in segments that are joined in rising order, and a hidden slot adds
//         exactly zero. It reads its own page and the first one open, and the others packed if the encoding packs. So
//         its result depends on neither the queries beside it nor the threads that share the segments.
// Twin:   taut.graph.torch_attention, and taut.lm.state.reference_attention for the packed encodings.
#include "attention/kernels/absorbed.h"
#include "attention/kernels/latents.h"
#include "attention/kernels/packed_pages.h"
#include "attention/kernels/sparse_index.h"

namespace taut {

void write_tokens(const Attention& job, float* scratch) {
    alignas(64) float key[kMaxLatent], value[kMaxLatent];
    for (int token = 0; token < job.tokens; ++token) {
        const int number = (job.first_slot + token) / kPageSlots, slot = (job.first_slot + token) % kPageSlots;
        for (int at = 0; at < job.head_size && token + 4 < job.tokens; at += 16)
            prefetch(job.keys[token + 4] + at), prefetch(job.values[token + 4] + at);
        if (job.latents.keys) {
            to_latent(job, job.keys[token], job.latents.keys, job.shape.key_width, key);
            to_latent(job, job.values[token], job.latents.values, job.shape.value_width, value);
        } else {
            rotate_head(job, job.keys[token], token, key);
            copy_head(job.values[token], job.value_size(), value);
        }
        const Page page(job.table.open(number), job.shape);
        store_key(key, page, slot);
        store_value(value, page, slot);
        if (job.shape.packs() && number > 0 && slot == kPageSlots - 1) pack_page(job, number, scratch);
    }
}

void read_tokens(const Attention& job, const int32_t* slots) {
    alignas(64) float key[kMaxHeadSize], rotated[kMaxHeadSize], value[kMaxHeadSize];
    for (int token = 0; token < job.tokens; ++token) {
        const int number = slots[token] / kPageSlots, slot = slots[token] % kPageSlots;
        if (job.shape.packs() && job.table.packed_lines[number] >= 0)
            load_slot(PackedPage(job.table.packed(number), job.shape), slot, key, value);
        else
            load_slot(Page(job.table.open(number), job.shape), slot, key, value);
        rotate_head(job, key, token, rotated);
        std::copy_n(rotated, job.head_size, job.keys[token]);
        std::copy_n(value, job.value_size(), job.values[token]);
    }
}

class Attending {
   public:
    Attending(const Attention& job, float* scratch)
        : job_(job),
          rows_(job.tokens * job.queries_per_token),
          queries_{scratch, job.query_floats()},
          running_(queries_[rows_], job),
          joined_(running_.mix(rows_), job),
          latent_scores_(reinterpret_cast<PageWeights*>(joined_.mix(rows_))),
          spare_(latent_scores_[job.latent ? rows_ : 0]) {}

    void run(const Share* share) {
        prepare_queries();
        if (share && share->first < share->last) {
            const int last_page = (job_.first_segment() + share->last) * kSegmentPages - 1;
            for (int segment = share->first; segment < share->last; ++segment)
                add_segment(segment, Sums(share->sums + segment * job_.segment_floats(), job_), last_page);
            return;
        }
        joined_.clear(rows_);
        for (int token = 0, row = 0; job_.sparse_index.data && token < job_.tokens;
             ++token, row += job_.queries_per_token)
            attend_sparse_index(job_, queries_[row], joined_, row, spare_);
        for (int segment = 0; segment < job_.segments(); ++segment) {
            if (!share) add_segment(segment, running_, job_.last_page());
            joined_.join(share ? Sums(share->sums + segment * job_.segment_floats(), job_) : running_, rows_);
        }
        finish();
    }

   private:
    // Returns the factor of a token's queries that makes 2^score a weight.
    float query_scale(int token) const {
        const auto [beta, period, offset] = job_.growth;
        const float scale = job_.scale * kLog2E;
        return beta ? scale * (1 + beta * std::log1p(float((job_.first_position + token + offset) / period))) : scale;
    }

    void prepare_queries() {
        const int padded = SparseIndex::padded(job_.head_size), bits = job_.shape.sketch_bits();
        for (int token = 0, row = 0; token < job_.tokens; ++token) {
            const float scale = query_scale(token);
            for (int head = 0; head < job_.queries_per_token; ++head, ++row) {
                const float* given = job_.queries[token] + head * job_.head_stride;
                float* query = queries_[row];
                for (int at = 0; at < job_.head_size; at += 16) prefetch(given + 4 * job_.queries.stride + at);
                rotate_head(job_, given, token, query);
                copy_head(job_.latent_queries[token] + head * job_.latent, job_.latent, query + padded);
                for (int at = 0; at < padded + SparseIndex::padded(job_.latent); at += kLanes)
                    store(query + at, load<Floats>(query + at) * scale);
                for (int first = 0; first < bits; first += 2 * kLanes) {
                    Floats sketch[1][2] = {};
                    accumulate(sketch, query, 0, job_.head_size,
                               [&](int k, int v) { return load<Floats>(job_.sketch + k * bits + first + v * kLanes); });
                    std::memcpy(query + padded + first, sketch, sizeof sketch);
                }
            }
        }
    }

    // Returns the first row whose token lies at `slot` or later.
    int row_from(int slot) const { return std::clamp(slot - job_.first_slot, 0, job_.tokens) * job_.queries_per_token; }

    // Calls body(first row, row count as a constant, what each sees of the page) over rows [begin, end).
    template <class Body>
    TAUT_INLINE void for_blocks(int begin, int end, int number, Body body) const {
        int slot = job_.first_slot + (begin ? begin / job_.queries_per_token : 0), head = 0;
        for_even_row_blocks(end - begin, [&](int row, auto count) {
            Visible visible[count];
            for (Visible& range : visible) {
                range = {job_.first_seen(slot) - number * kPageSlots, slot + 1 - number * kPageSlots};
                if (++head == job_.queries_per_token) head = 0, ++slot;
            }
            body(begin + row, count, visible);
        });
    }

    void add_segment(int segment, const Sums& sums, int last_page) const {
        const int start = (job_.first_segment() + segment) * kSegmentPages;
        const int stop = std::min(start + kSegmentPages, job_.last_page() + 1);
        auto is_packed = [&](int number) { return job_.shape.packs() && number > 0 && number < job_.last_page(); };
        auto bytes = [&](int number) {
            return is_packed(number) ? job_.table.packed(number) : job_.table.open(number);
        };
        last_page = std::min(last_page, job_.last_page());
        sums.clear(rows_);
        for (int number = std::max(start, job_.first_page()); number < stop; ++number) {
            const int begin = row_from(number * kPageSlots), next = (number + 1) * kPageSlots;
            const int end = row_from(job_.first_blind(next - 1));
            const int middle = is_packed(number) ? row_from(next) : end;
            const ptrdiff_t ahead = bytes(std::min(number + 1, last_page)) - bytes(number);
            if (begin < middle) add_open(number, begin, middle, sums, middle == end ? ahead : 0);
            if (middle < end) add_packed(number, middle, end, sums, ahead);
        }
    }

    template <class AnyPage>
    void score_latents(const AnyPage& page, int number, int begin, int end) const {
        const int slots = std::min(job_.first_slot + job_.tokens - number * kPageSlots, kPageSlots);
        const Rows queries{queries_[begin] + SparseIndex::padded(job_.head_size), queries_.stride};
        score_values(page, job_.shape.padded(), slots, queries, end - begin, latent_scores_ + begin, spare_);
    }

    TAUT_INLINE float to_weights(float* scores, Visible visible, int vectors, const Sums& sums, int row) const {
        for (int at = 0; job_.latent && at < vectors * kLanes; at += kLanes)
            store(scores + at, load<Floats>(scores + at) + load<Floats>(latent_scores_[row] + at));
        return soften(scores, visible, vectors, sums, row);
    }

    void add_open(int number, int begin, int end, const Sums& sums, ptrdiff_t ahead) const {
        const Page page(job_.table.open(number), job_.shape);
        PageWeights* rebuilt = job_.latents.keys ? reinterpret_cast<PageWeights*>(spare_) : nullptr;
        if (rebuilt) rebuild_keys(job_, page, number, rebuilt);
        if (job_.latent) score_latents(page, number, begin, end);
        for_blocks(begin, end, number, [&](int row, auto count, const Visible* visible) {
            constexpr int kRows = count;
            const int slots = std::min(visible[kRows - 1].end, kPageSlots), vectors = ceil_div(slots, kLanes);
            const bool fetches = row + kRows == end && ahead;
            alignas(64) PageWeights weights[kRows];
            float decays[kRows];
            if (rebuilt)
                score_rebuilt<kRows>(rebuilt, job_.head_size, queries_[row], queries_.stride, weights);
            else
                (fetches ? score_open<kRows, true> : score_open<kRows, false>)(page, queries_[row], queries_.stride,
                                                                               vectors, weights, ahead);
            for (int r = 0; r < kRows; ++r) decays[r] = to_weights(weights[r], visible[r], vectors, sums, row + r);
            (fetches ? mix_open<kRows, true> : mix_open<kRows, false>)(page, weights, decays, slots, sums.mix(row),
                                                                       sums.stride, ahead);
        });
    }

    void add_packed(int number, int begin, int end, const Sums& sums, ptrdiff_t next) const {
        const PackedPage page(job_.table.packed(number), job_.shape);
        const int padded = job_.shape.padded(), bits = job_.shape.value_bits();
        if (job_.latent) score_latents(page, number, begin, end);
        for_blocks(begin, end, number, [&](int row, auto count, const Visible* visible) {
            constexpr int kRows = count;
            const ptrdiff_t ahead = row + kRows == end ? next : 0;
            alignas(64) PageWeights weights[kRows];
            float decays[kRows];
            if (job_.shape.sketch_bits())
                score_sketched<kRows>(job_, page, queries_[row], queries_.stride, weights, ahead);
            else
                (bits == 8 ? score_packed<8, kRows> : score_packed<4, kRows>)(page, job_.shape.padded_keys(),
                                                                              queries_[row], queries_.stride, weights,
                                                                              ahead);
            for (int r = 0; r < kRows; ++r) decays[r] = to_weights(weights[r], visible[r], kPageVectors, sums, row + r);
            const auto mix = bits == 8 ? mix_packed<8, kRows> : bits == 4 ? mix_packed<4, kRows> : mix_packed<2, kRows>;
            mix(page, padded, weights, decays, sums.mix(row), sums.stride, ahead);
        });
    }

    void finish() const {
        const int size = job_.value_size();
        for (int token = 0, row = 0; token < job_.tokens; ++token)
            for (int head = 0; head < job_.queries_per_token; ++head, ++row) {
                const Floats inverse = normalizer(joined_, row, job_.sinks ? job_.sinks + head : nullptr);
                float* output = job_.output[token] + head * size;
                if (job_.latents.keys)
                    from_latent(job_, joined_.mix(row), inverse[0], output);
                else
                    for (int at = 0; at < size; at += kLanes)
                        store_some(output + at, load<Floats>(joined_.mix(row) + at) * inverse, size - at);
                if (!job_.observed.data) continue;
                float* observed = job_.observed[token] + head * (job_.head_size + job_.latent);
                std::copy_n(queries_[row], job_.head_size, observed);
                std::copy_n(queries_[row] + SparseIndex::padded(job_.head_size), job_.latent,
                            observed + job_.head_size);
            }
    }

    const Attention& job_;
    const int rows_;
    const Rows queries_;
    const Sums running_, joined_;
    PageWeights* const latent_scores_;  // These are for the page at hand.
    float* const spare_;
};

void attend(const Attention& job, const Share* share, float* scratch) { Attending(job, scratch).run(share); }

const void* taut_kernels() {
    static constexpr AttentionKernels kKernels{
        .write_tokens = write_tokens, .read_tokens = read_tokens, .attend = attend};
    return &kKernels;
}

}  // namespace taut

// Keeps a neighbour list with a skin, for any cell and any mix of periodic and open directions.
//
// Periodic images become explicit sites. Atoms are split in space into chunks, each with a "halo": its own atoms
// and then the sites near them. Lists hold 16-bit places in the halo, which halves the largest array of a big system,
// and a chunk's positions and forces fit in cache. Nothing here depends on the number of threads.
#pragma once

#include <array>
#include <vector>

#include "potential/contract.h"
#include "potential/space.h"
#include "runtime/thread_pool.h"

namespace taut {

struct Structure {
    int atoms;
    const Vector* positions;
    const int32_t* elements;
    Basis cell;  // Open directions hold any vectors that complete the basis.
    std::array<bool, 3> periodic;
};

struct Chunk {
    int atoms;
    std::vector<int32_t> halo;
    std::vector<uint32_t> starts;  // Says where each atom's list starts, and where the last one ends.
    std::vector<uint16_t> listed;
};

class NeighbourList {
   public:
    NeighbourList(const PotentialKernels& kernels, double cutoff) : kernels_(kernels), cutoff_(cutoff) {}

    // Moves the sites, and builds the list again if it could miss a pair. A fault names an atom, and leaves no list.
    void update(const Structure& structure, double skin, bool afresh, ThreadPool::Region& region, Totals& totals);

    const std::vector<Chunk>& chunks() const { return chunks_; }
    const Site& site(int number) const { return sites_[number]; }
    int atom_of(int site) const { return images_[site].atom; }
    int builds() const { return builds_; }

   private:
    struct Image {
        int32_t atom;
        std::array<int32_t, 3> shift;  // Counts cell vectors.
    };

    bool covers(const Structure& structure) const;
    void build(const Structure& structure, double skin, ThreadPool::Region& region, Totals& totals);
    bool make_images(const Structure& structure, Totals& totals);
    void place_sites(const Structure& structure, ThreadPool::Region& region);

    const PotentialKernels& kernels_;
    const double cutoff_;
    std::vector<Image> images_;  // Each atom's first image comes before all the others.
    std::vector<Site> sites_;
    std::vector<Chunk> chunks_;
    int builds_ = 0;

    // These keep their values from the last build.
    double reach_ = 0;
    std::vector<Vector> positions_;
    Basis cell_{};
    std::array<bool, 3> periodic_{};
};

}  // namespace taut

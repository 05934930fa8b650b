#include "potential/neighbours.h"

#include <atomic>
#include <new>

namespace taut {
namespace {

constexpr int kMaxChunkTiles = 5, kMaxHalo = 1 << 16;
constexpr int kWantedHalo = 1 << 13;  // A chunk with a larger halo is split, if it can be.
constexpr double kMaxCoordinate = 1e8, kMaxSites = 2e9;

// Turns ranges of points into chunks, on one thread.
class ChunkBuilder {
   public:
    ChunkBuilder(const PotentialKernels& kernels, std::span<const Point> points, std::span<const Tree> trees,
                 double reach)
        : kernels_(kernels), points_(points), trees_(trees), reach_(reach) {}

    // Returns false if some point has more neighbours than a halo holds.
    bool add(int begin, int end, std::vector<Chunk>& chunks) {
        Box box;
        for (int k = begin; k < end; ++k) box.include(points_[k].position);
        const size_t limit = end - begin > 1 ? kWantedHalo : kMaxHalo;
        if (!find_halo(begin, end, box, limit)) {
            const int middle = (begin + end) / 2;
            return end - begin > 1 && add(begin, middle, chunks) && add(middle, end, chunks);
        }

        const int count = int(halo_.size()), padded = round_up(count, kLine);
        coordinates_.assign(3 * padded, NAN);
        for (int axis = 0; axis < 3; ++axis)
            for (int k = 0; k < count; ++k)
                coordinates_[axis * padded + k] = float(points_[halo_[k]].position[axis] - box.low[axis]);
        const Points near{&coordinates_[0], &coordinates_[padded], &coordinates_[2 * padded], count};
        const float rounding = 1e-6 * (box.side(box.longest_axis()) + reach_);

        std::vector<uint32_t> starts(end - begin + 1);
        for (int atom = 0; atom < end - begin; ++atom) {
            found_.resize(std::max<size_t>(found_.size(), starts[atom] + padded + kLine));
            starts[atom + 1] =
                starts[atom] + kernels_.list_neighbours(near, atom, reach_ + rounding, &found_[starts[atom]]);
        }
        chunks.push_back({end - begin, halo_, starts, {found_.begin(), found_.begin() + starts.back()}});
        return true;
    }

   private:
    bool find_halo(int begin, int end, const Box& box, size_t limit) {
        halo_.clear();
        for (int k = begin; k < end; ++k) halo_.push_back(k);
        for (const Tree& tree : trees_)
            tree.near(box, reach_, [&](const Tree::Node& leaf) {
                size_t count = halo_.size();
                if (count > limit) return;
                halo_.resize(count + leaf.end - leaf.begin);
                for (int k = leaf.begin; k < leaf.end; ++k) {
                    const Vector& point = points_[k].position;
                    halo_[count] = k;
                    count += (box.square_gap(point, point) <= reach_ * reach_) & (k < begin || k >= end);
                }
                halo_.resize(count);
            });
        return halo_.size() <= limit;
    }

    const PotentialKernels& kernels_;
    std::span<const Point> points_;
    std::span<const Tree> trees_;
    const double reach_;
    std::vector<int32_t> halo_, found_;
    std::vector<float> coordinates_;
};

}  // namespace

void NeighbourList::update(const Structure& structure, double skin, bool afresh, ThreadPool::Region& region,
                           Totals& totals) {
    for (int atom = 0; atom < structure.atoms; ++atom)
        for (double coordinate : structure.positions[atom])
            if (!(std::abs(coordinate) < kMaxCoordinate)) return totals.report(Fault::not_finite, atom);
    if (afresh || !covers(structure))
        build(structure, skin, region, totals);
    else
        place_sites(structure, region);
}

// Motion is split into the strain of the cell and what is left. A pair that was beyond the reach is still beyond the
// cutoff if the strain and twice the largest remainder cannot close the gap.
bool NeighbourList::covers(const Structure& structure) const {
    if (positions_.size() != size_t(structure.atoms) || periodic_ != structure.periodic) return false;
    const Basis undo = inverse(cell_);
    Basis map;
    double strain = 0;
    for (int k = 0; k < 3; ++k) {
        map[k] = times(undo[k], structure.cell);
        strain += square_distance(map[k], {double(k == 0), double(k == 1), double(k == 2)});
    }
    const double allowed = (reach_ * (1 - std::sqrt(strain)) - cutoff_) / 2;
    double moved = 0;
    for (int atom = 0; atom < structure.atoms; ++atom)
        moved = std::max(moved, square_distance(structure.positions[atom], times(positions_[atom], map)));
    return std::sqrt(moved) <= allowed;
}

void NeighbourList::build(const Structure& structure, double skin, ThreadPool::Region& region, Totals& totals) {
    const int atoms = structure.atoms;
    positions_.clear(), chunks_.clear();
    reach_ = cutoff_ + skin;
    if (!make_images(structure, totals)) return;
    const int count = int(images_.size());
    place_sites(structure, region);
    std::vector<Point> points(count);
    for (int k = 0; k < count; ++k) points[k] = {{sites_[k].x, sites_[k].y, sites_[k].z}, k};

    // Small systems get small chunks, so that every thread has some.
    const int size = kTileAtoms * std::clamp(atoms / (32 * kTileAtoms), 1, kMaxChunkTiles);
    const Tree trees[] = {Tree(points, 0, atoms, size), Tree(points, atoms, count, size)};
    {
        std::vector<Image> sorted(count);
        for (int k = 0; k < count; ++k) sorted[k] = images_[points[k].label];
        images_.swap(sorted);
    }
    place_sites(structure, region);

    const int leaves = ceil_div(atoms, size), tasks = std::min(leaves, 256);
    std::vector<std::vector<Chunk>> made(tasks);
    std::vector<int> crowded(tasks, -1);
    std::atomic<bool> out_of_memory = false;
    region.run(tasks, [&](int task, int) {
        try {
            ChunkBuilder builder(kernels_, points, trees, reach_);
            for (int leaf = int64_t(leaves) * task / tasks; leaf < int64_t(leaves) * (task + 1) / tasks; ++leaf)
                if (!builder.add(leaf * size, std::min(atoms, (leaf + 1) * size), made[task])) {
                    crowded[task] = leaf * size;
                    return;
                }
        } catch (const std::bad_alloc&) {
            out_of_memory = true;
        }
    });
    if (out_of_memory) throw std::bad_alloc();
    for (int site : crowded)
        if (site >= 0) return totals.report(Fault::too_dense, atom_of(site));
    for (auto& some : made) std::move(some.begin(), some.end(), std::back_inserter(chunks_));
    positions_.assign(structure.positions, structure.positions + atoms);
    cell_ = structure.cell, periodic_ = structure.periodic;
    ++builds_;
}

// Each atom gets one image inside the cell, and every other that lies within the reach of the cell's faces.
bool NeighbourList::make_images(const Structure& structure, Totals& totals) {
    const Basis undo = inverse(structure.cell);
    Vector margins{};
    double copies = 1;
    for (int axis = 0; axis < 3; ++axis) {
        if (structure.periodic[axis]) margins[axis] = reach_ * std::hypot(undo[0][axis], undo[1][axis], undo[2][axis]);
        copies *= 1 + 2 * margins[axis];
    }
    if (!(copies <= 4 * kMaxHalo && copies * structure.atoms <= std::min(kMaxSites, 1e7 + 30. * structure.atoms))) {
        totals.report(Fault::too_dense, 0);
        return false;
    }

    images_.reserve(size_t(copies * structure.atoms * 1.01));
    images_.resize(structure.atoms);
    for (int atom = 0; atom < structure.atoms; ++atom) {
        const Vector fractions = times(structure.positions[atom], undo);
        std::array<int32_t, 3> home{}, low{}, high{};
        for (int axis = 0; axis < 3; ++axis) {
            if (!structure.periodic[axis]) continue;
            if (!(std::abs(fractions[axis]) < 1e9)) {
                totals.report(Fault::not_finite, atom);
                return false;
            }
            home[axis] = -int32_t(std::floor(fractions[axis]));
            low[axis] = int32_t(std::ceil(-margins[axis] - fractions[axis]));
            high[axis] = int32_t(std::floor(1 + margins[axis] - fractions[axis]));
        }
        images_[atom] = {atom, home};
        for (int32_t a = low[0]; a <= high[0]; ++a)
            for (int32_t b = low[1]; b <= high[1]; ++b)
                for (int32_t c = low[2]; c <= high[2]; ++c)
                    if (std::array{a, b, c} != home) images_.push_back({atom, {a, b, c}});
    }
    return true;
}

void NeighbourList::place_sites(const Structure& structure, ThreadPool::Region& region) {
    constexpr int kBatch = 4096;
    const int count = int(images_.size());
    sites_.resize(count);
    region.run(ceil_div(count, kBatch), [&](int task, int) {
        for (int k = task * kBatch; k < std::min(count, (task + 1) * kBatch); ++k) {
            const auto [atom, shift] = images_[k];
            const Vector &at = structure.positions[atom],
                         by = times({double(shift[0]), double(shift[1]), double(shift[2])}, structure.cell);
            sites_[k] = {at[0] + by[0], at[1] + by[1], at[2] + by[2], double(structure.elements[atom])};
        }
    });
}

}  // namespace taut

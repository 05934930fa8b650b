// Defines pair_style taut as a LAMMPS plugin. It is shipped as source because LAMMPS's headers are under the GPL, and
// taut.potential.lammps.plugin compiles it. It links neither LAMMPS nor MPI and makes no MPI call, so that one binary
// serves any MPI: LAMMPS's symbols resolve when it is loaded.
#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "atom.h"
#include "comm.h"
#include "error.h"
#include "force.h"
#include "interface.h"
#include "lammps.h"
#include "lammps_exclusions.h"
#include "memory.h"
#include "neigh_list.h"
#include "neighbor.h"
#include "pair.h"
#include "taut_build.h"  // Defines kPython and kLammpsVersion.
#include "update.h"

using namespace LAMMPS_NS;

namespace {

constexpr char kModelFollows = '+', kErrorFollows = '-';

// Python reads the model, so that every kind of file is checked by the same code here as anywhere else.
std::string ask_python(const std::vector<std::string>& arguments) {
    std::vector<const char*> command = {kPython, "-P", "-m", "taut.potential.lammps.emit"};
    for (const std::string& argument : arguments) command.push_back(argument.c_str());
    command.push_back(nullptr);
    size_t size = 0;
    const char* answer = taut_output_of(command.data(), &size);
    if (!answer) return kErrorFollows + std::string(taut_potential_error());
    if (size == 0 || size > INT_MAX)
        return kErrorFollows + std::string(kPython) +
               " did not read the model. Run `taut potential lammps` to check it.";
    return {answer, size};
}

// The pair style checks the atoms against these. taut.potential.lammps.emit prints a line for each element.
struct ElementFacts {
    double lightest, heaviest, mass;  // The first two bound the masses that fit the element's name.
    int sparse_below, fewest_neighbours;
};

std::string rounded(double value) {
    char text[32];
    std::snprintf(text, sizeof text, "%.5g", value);
    return text;
}

class PairTaut : public Pair {
   public:
    explicit PairTaut(LAMMPS* lammps) : Pair(lammps) {
        manybody_flag = one_coeff = no_virial_fdotr_compute = 1;
        single_enable = restartinfo = 0;
        centroidstressflag = CENTROID_AVAIL;
    }

    ~PairTaut() override {
        if (!allocated) return;
        memory->destroy(setflag);
        memory->destroy(cutsq);
        memory->destroy(scales_);
    }

    void settings(int count, char** words) override {
        charge_ = multiplicity_ = "";
        for (int k = 0; k < count; k += 2) {
            const std::string key = words[k];
            if ((key != "charge" && key != "multiplicity") || k + 1 == count)
                refuse("found \"" + key + "\"; expected pair_style taut [charge Q] [multiplicity M].");
            (key == "charge" ? charge_ : multiplicity_) = words[k + 1];
        }
        potential_.reset();
    }

    void coeff(int count, char** words) override {
        const int types = atom->ntypes;
        if (count != 3 + types || std::strcmp(words[0], "*") || std::strcmp(words[1], "*"))
            refuse("expected pair_coeff * * MODEL and then an element or NULL for each of the " +
                   std::to_string(types) + " atom types, as in: pair_coeff * * model.pt Cu Ni");
        if (!allocated) {
            memory->create(setflag, types + 1, types + 1, "pair:setflag");
            memory->create(cutsq, types + 1, types + 1, "pair:cutsq");
            memory->create(scales_, types + 1, types + 1, "pair:scale");
            map = new int[types + 1];
            allocated = 1;
        }
        map_element2type(types, words + 3);
        map[0] = -1;
        std::fill_n(scales_[0], (types + 1) * (types + 1), 1.);
        checked_masses_.assign(types + 1, 0);

        std::vector<std::string> arguments = {words[2], charge_, multiplicity_};
        arguments.insert(arguments.end(), elements, elements + nelements);
        const std::string answer = share(comm->me == 0 ? ask_python(arguments) : "");
        if (answer[0] != kModelFollows) refuse(answer.substr(1));
        const size_t records = answer.find("\n\n") + 2;
        std::istringstream lines(answer.substr(1, records - 1));
        facts_.resize(nelements);
        for (ElementFacts& facts : facts_)
            lines >> facts.lightest >> facts.heaviest >> facts.mass >> facts.sparse_below >> facts.fewest_neighbours;
        potential_.reset(taut_potential_open(answer.data() + records, answer.size() - records));
        if (!potential_) stop(std::string("cannot load the model: ") + taut_potential_error());
    }

    void init_style() override {
        if (!potential_) refuse("there is no model. Give pair_coeff * * MODEL ELEMENTS after pair_style.");
        if (std::strcmp(update->unit_style, "metal"))
            refuse("units are " + std::string(update->unit_style) +
                   ", and the model works in eV and Angstrom. Use units metal.");
        if (!force->newton_pair) refuse("newton is off, which would lose the forces on ghost atoms. Use newton on.");
        neighbor->add_request(this, NeighConst::REQ_FULL);
        if (comm->me == 0) check_masses();
    }

    // fix adapt and compute fep use this. They change the scales in place, and nothing else depends on them.
    void* extract(const char* name, int& dimensions) override {
        dimensions = 2;
        return std::strcmp(name, "scale") ? nullptr : scales_;
    }
    void reinit() override {}

    double init_one(int i, int j) override {
        if (!setflag[i][j]) refuse("an atom type is NULL. Name its element, or cover it with pair_style hybrid.");
        return taut_potential_cutoff(potential_.get());
    }

    void compute(int energy_flags, int virial_flags) override {
        ev_init(energy_flags, virial_flags);
        const int sites = atom->nlocal + atom->nghost;
        const double scale = common_scale();
        if (!list->inum) return;
        const int* types = types_of_present_atoms(sites);
        if (neighbor->ago == 0) check_list(types);
        if (scale != 1) forces_.assign(3 * size_t(sites), 0);
        if (eflag_atom) energies_.assign(sites, 0);
        const bool by_atom = vflag_atom || cvflag_atom;
        if (by_atom) virials_.assign(9 * size_t(sites), 0);
        const taut_frame frame{sites,
                               atom->x[0],
                               types,
                               atom->ntypes + 1,
                               map,
                               list->inum,
                               list->ilist,
                               list->numneigh,
                               list->firstneigh,
                               NEIGHMASK,
                               scale == 1 ? atom->f[0] : forces_.data(),
                               eflag_atom ? energies_.data() : nullptr,
                               by_atom ? virials_.data() : nullptr};
        taut_totals totals;
        check(taut_potential_compute(potential_.get(), &frame, &totals), totals);
        if (eflag_global) eng_vdwl += scale * totals.energy;
        for (int k = 0; vflag_global && k < 6; ++k) virial[k] += scale * totals.virial[k];
        for (size_t k = 0; scale != 1 && k < forces_.size(); ++k) atom->f[0][k] += scale * forces_[k];
        for (int site = 0; eflag_atom && site < sites; ++site) eatom[site] += scale * energies_[site];

        constexpr int kEntries[] = {0, 4, 8, 1, 2, 5, 3, 6, 7};  // xx, yy, zz, xy, xz, yz, yx, zx, zy
        for (int site = 0; by_atom && site < sites; ++site) {
            const double* tensor = &virials_[9 * size_t(site)];
            for (int k = 0; cvflag_atom && k < 9; ++k) cvatom[site][k] += scale * tensor[kEntries[k]];
            for (int k = 0; vflag_atom && k < 6; ++k)
                vatom[site][k] += scale * (tensor[kEntries[k]] + tensor[kEntries[k < 3 ? k : k + 3]]) / 2;
        }
    }

   private:
    // Every rank calls refuse at once, while one rank may call stop.
    [[noreturn]] void refuse(const std::string& message) { error->all(FLERR, "Pair style taut: " + message); }
    [[noreturn]] void stop(const std::string& message) {
        if (comm->nprocs == 1) refuse(message);  // With one rank, this avoids MPI_Abort.
        error->one(FLERR, "Pair style taut: " + message);
    }
    void warn(const std::string& message) { error->warning(FLERR, "Pair style taut: " + message); }

    std::string now() const { return "at step " + std::to_string(update->ntimestep) + ", "; }
    std::string id_of(int site) const { return atom->tag_enable ? std::to_string(atom->tag[site]) : "(no ID)"; }
    std::string name_of(int site) const { return id_of(site) + " (" + elements[map[atom->type[site]]] + ")"; }

    // Sends bytes from rank 0 to all, so that a thousand ranks do not each start Python.
    std::string share(std::string bytes) {
        std::string received = bytes;
        auto keep = [](int size, char* data, void* target) {
            if (size) static_cast<std::string*>(target)->assign(data, size);
        };
        comm->ring(int(bytes.size()), 1, bytes.data(), 1, keep, nullptr, &received, 0);
        return received;
    }

    // A many-body energy cannot be divided among pairs of types, so all pairs must have the same scale.
    double common_scale() {
        const double* first = nullptr;
        for (int i = 1; i <= atom->ntypes; ++i)
            for (int j = i; j <= atom->ntypes; ++j) {
                if (map[i] < 0 || map[j] < 0) continue;
                if (!first) first = &scales_[i][j];
                if (scales_[i][j] != *first)
                    refuse("the scale of types " + std::to_string(i) + " " + std::to_string(j) + " is " +
                           rounded(scales_[i][j]) + " and that of others " + rounded(*first) +
                           ", but the model can only be scaled as a whole. Name all its types, as in: fix ID all "
                           "adapt 1 pair taut scale * * v_name");
            }
        return first ? *first : 1;
    }

    // Type 0 hides an atom. Without that, an excluded atom would keep the energy of a lone atom.
    const int* types_of_present_atoms(int sites) {
        const int absent = taut_lammps::absent_groups(*neighbor);
        if (!absent) return atom->type;
        types_.resize(sites);
        for (int site = 0; site < sites; ++site) types_[site] = atom->mask[site] & absent ? 0 : atom->type[site];
        return types_.data();
    }

    // Names in the wrong order give a plausible energy, and the masses are the only sign of it.
    void check_masses() {
        for (int type = 1; atom->mass && type <= atom->ntypes; ++type) {
            const double mass = atom->mass[type];
            if (map[type] < 0 || !atom->mass_setflag[type] || mass == checked_masses_[type]) continue;
            checked_masses_[type] = mass;
            const ElementFacts& facts = facts_[map[type]];
            const bool is_rounded = std::abs(mass - std::round(facts.mass)) < 1e-5;
            if (!is_rounded && (mass < facts.lightest || mass > facts.heaviest))
                warn("type " + std::to_string(type) + " weighs " + rounded(mass) + " but is named " +
                     elements[map[type]] + ", which weighs " + rounded(facts.mass) +
                     ". Unless that mass is intended, check the order of the elements in pair_coeff.");
        }
    }

    void check_list(const int* types) {
        const taut_lammps::Exclusions exclusions{*atom, *neighbor, *group, types, map};
        for (const std::string& found : {exclusions.of_bonded_atoms(), exclusions.of_neigh_modify()})
            if (!found.empty()) stop(found);
        if (comm->me == 0 && !warned_of_hybrid_)
            if (const std::string found = exclusions.of_hybrid(*list); !found.empty())
                warned_of_hybrid_ = true, warn(found);
        for (int k = 0; k < list->inum && !warned_of_sparse_; ++k) check_neighbour_count(list->ilist[k], types);
    }

    void check_neighbour_count(int site, const int* types) {
        if (map[types[site]] < 0) return;
        const ElementFacts& facts = facts_[map[types[site]]];
        const double cutoff = taut_potential_cutoff(potential_.get()), *here = atom->x[site];
        int count = 0;
        for (int k = 0; k < list->numneigh[site] && count < facts.sparse_below; ++k) {
            const int other = list->firstneigh[site][k] & NEIGHMASK;
            const double* there = atom->x[other];
            const double x = there[0] - here[0], y = there[1] - here[1], z = there[2] - here[2];
            count += map[types[other]] >= 0 && x * x + y * y + z * z < cutoff * cutoff;
        }
        if (count >= facts.sparse_below) return;
        warned_of_sparse_ = true;
        warn(now() + "atom " + name_of(site) + " has " + std::to_string(count) +
             " neighbours within the cutoff, and the model was trained on no such atom with fewer than " +
             std::to_string(facts.fewest_neighbours) + ". This is said only once.");
    }

    void check(int fault, const taut_totals& totals) {
        if (fault == TAUT_FINE) {
            if (warned_of_distance_ || !totals.novel_distance) return;
            warned_of_distance_ = true;
            return warn(
                now() + "atoms " + name_of(totals.novel_site) + " and " + name_of(totals.novel_other) + " are " +
                std::to_string(totals.novel_distance) +
                " Angstrom apart, and the model was not trained on these elements so close. This is said only once.");
        }
        if (fault == TAUT_COINCIDENT)
            stop(now() + "atoms " + id_of(totals.site) + " and " + id_of(totals.other) +
                 " coincide. Remove one of them, for example with delete_atoms overlap.");
        if (fault == TAUT_NOT_FINITE)
            stop(now() + "the position, energy or forces of atom " + id_of(totals.site) +
                 " are not finite. Check the structure, or shorten the time step.");
        stop(now() + taut_potential_error());
    }

    std::string charge_, multiplicity_;
    std::unique_ptr<taut_potential, void (*)(taut_potential*)> potential_{nullptr, taut_potential_close};
    std::vector<ElementFacts> facts_;
    double** scales_ = nullptr;
    std::vector<int> types_;
    std::vector<double> forces_, energies_, virials_, checked_masses_;
    bool warned_of_distance_ = false, warned_of_sparse_ = false, warned_of_hybrid_ = false;
};

// LAMMPS reads this when a plugin registers a style. The header that declares it is not always installed.
struct Registration {
    const char *version, *kind, *name, *description, *author;
    void* (*make)(void*);
    void* handle;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) void lammpsplugin_init(void* lammps, void* handle, void* enrol) {
    const char* running = static_cast<LAMMPS*>(lammps)->version;
    if (std::strcmp(running, kLammpsVersion)) {
        std::fprintf(stderr,
                     "Pair style taut was built for LAMMPS %s, and this is %s. Build it again with "
                     "`taut potential lammps --lmp PROGRAM --headers FOLDER`.\n",
                     kLammpsVersion, running);
        return;
    }
    auto make = [](void* instance) -> void* {
        return static_cast<Pair*>(new PairTaut(static_cast<LAMMPS*>(instance)));
    };
    Registration style{kLammpsVersion, "pair", "taut", "Compressed DPA4C potentials", "The taut project", make, handle};
    reinterpret_cast<void (*)(void*, void*)>(enrol)(&style, lammps);
}

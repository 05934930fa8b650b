// pair_style taut, as a LAMMPS plugin. It is shipped as source because LAMMPS's headers are under the GPL, and
// taut.potential.lammps.plugin compiles it. It links neither LAMMPS nor MPI and makes no MPI call, so that one binary
// serves any MPI: LAMMPS's symbols resolve when it is loaded.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "atom.h"
#include "comm.h"
#include "error.h"
#include "force.h"
#include "interface.h"
#include "lammps.h"
#include "memory.h"
#include "neigh_list.h"
#include "neighbor.h"
#include "pair.h"
#include "taut_build.h"  // Defines kPython and kLammpsVersion.
#include "update.h"

extern char** environ;
using namespace LAMMPS_NS;

namespace {

constexpr char kModelFollows = '+', kErrorFollows = '-';

// Python reads the model, so that every kind of file is checked by the same code here as anywhere else.
std::string ask_python(const std::vector<std::string>& arguments) {
    std::vector<const char*> command = {kPython, "-P", "-m", "taut.potential.lammps.emit"};
    for (const std::string& argument : arguments) command.push_back(argument.c_str());
    command.push_back(nullptr);
    int ends[2];
    if (pipe(ends)) return kErrorFollows + std::string("cannot make a pipe: ") + std::strerror(errno);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, 0, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&actions, ends[1], 1);
    pid_t child;
    const int failure = posix_spawn(&child, kPython, &actions, nullptr, const_cast<char**>(command.data()), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);

    std::string answer;
    std::vector<char> block(1 << 16);
    for (ssize_t size; (size = read(ends[0], block.data(), block.size())) != 0;) {
        if (size < 0 && errno != EINTR) break;
        if (size > 0) answer.append(block.data(), size);
    }
    close(ends[0]);
    int status = 0;
    while (!failure && waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    if (failure || status || answer.empty() || answer.size() > INT_MAX)
        return kErrorFollows + std::string(kPython) +
               " did not read the model. Run `taut potential lammps` to check it.";
    return answer;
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
            map = new int[types + 1];
            allocated = 1;
        }
        map_element2type(types, words + 3);
        map[0] = -1;

        std::vector<std::string> arguments = {words[2], charge_, multiplicity_};
        arguments.insert(arguments.end(), elements, elements + nelements);
        const std::string answer = share(comm->me == 0 ? ask_python(arguments) : "");
        if (answer[0] != kModelFollows) refuse(answer.substr(1));
        potential_.reset(taut_potential_open(answer.data() + 1, answer.size() - 1));
        if (!potential_) stop(std::string("cannot load the model: ") + taut_potential_error());
    }

    void init_style() override {
        if (!potential_) refuse("there is no model. Give pair_coeff * * MODEL ELEMENTS after pair_style.");
        if (std::strcmp(update->unit_style, "metal"))
            refuse("units are " + std::string(update->unit_style) +
                   ", and the model works in eV and Angstrom. Use units metal.");
        if (!force->newton_pair) refuse("newton is off, which would lose the forces on ghost atoms. Use newton on.");
        neighbor->add_request(this, NeighConst::REQ_FULL);
    }

    double init_one(int i, int j) override {
        if (!setflag[i][j]) refuse("an atom type is NULL. Name its element, or cover it with pair_style hybrid.");
        return taut_potential_cutoff(potential_.get());
    }

    void compute(int energy_flags, int virial_flags) override {
        ev_init(energy_flags, virial_flags);
        const int sites = atom->nlocal + atom->nghost;
        if (!list->inum) return;
        const bool by_atom = vflag_atom || cvflag_atom;
        if (by_atom) virials_.assign(9 * size_t(sites), 0);
        const taut_frame frame{sites,
                               atom->x[0],
                               atom->type,
                               atom->ntypes + 1,
                               map,
                               list->inum,
                               list->ilist,
                               list->numneigh,
                               list->firstneigh,
                               NEIGHMASK,
                               atom->f[0],
                               eflag_atom ? eatom : nullptr,
                               by_atom ? virials_.data() : nullptr};
        taut_totals totals;
        check(taut_potential_compute(potential_.get(), &frame, &totals), totals);
        if (eflag_global) eng_vdwl += totals.energy;
        for (int k = 0; vflag_global && k < 6; ++k) virial[k] += totals.virial[k];

        constexpr int kEntries[] = {0, 4, 8, 1, 2, 5, 3, 6, 7};  // xx, yy, zz, xy, xz, yz, yx, zx, zy
        for (int site = 0; by_atom && site < sites; ++site) {
            const double* tensor = &virials_[9 * size_t(site)];
            for (int k = 0; cvflag_atom && k < 9; ++k) cvatom[site][k] += tensor[kEntries[k]];
            for (int k = 0; vflag_atom && k < 6; ++k)
                vatom[site][k] += (tensor[kEntries[k]] + tensor[kEntries[k < 3 ? k : k + 3]]) / 2;
        }
    }

   private:
    // On every rank at once, or on one.
    [[noreturn]] void refuse(const std::string& message) { error->all(FLERR, "Pair style taut: " + message); }
    [[noreturn]] void stop(const std::string& message) { error->one(FLERR, "Pair style taut: " + message); }

    // From rank 0 to all, so that a thousand ranks do not each start Python.
    std::string share(std::string bytes) {
        std::string received = bytes;
        auto keep = [](int size, char* data, void* target) {
            if (size) static_cast<std::string*>(target)->assign(data, size);
        };
        comm->ring(int(bytes.size()), 1, bytes.data(), 1, keep, nullptr, &received, 0);
        return received;
    }

    void check(int fault, const taut_totals& totals) {
        if (fault == TAUT_FINE && (warned_ || !totals.novel_distance)) return;
        const std::string when = "at step " + std::to_string(update->ntimestep) + ", ";
        auto name = [&](int site) { return atom->tag_enable ? std::to_string(atom->tag[site]) : "(no ID)"; };
        if (fault == TAUT_FINE) {
            auto both = [&](int site) { return name(site) + " (" + elements[map[atom->type[site]]] + ")"; };
            warned_ = true;
            return error->warning(FLERR, "Pair style taut: " + when + "atoms " + both(totals.novel_site) + " and " +
                                             both(totals.novel_other) + " are " +
                                             std::to_string(totals.novel_distance) +
                                             " Angstrom apart, and the model was not trained on these elements so "
                                             "close. This is said only once.");
        }
        if (fault == TAUT_COINCIDENT)
            stop(when + "atoms " + name(totals.site) + " and " + name(totals.other) +
                 " coincide. Remove one of them, for example with delete_atoms overlap.");
        if (fault == TAUT_NOT_FINITE)
            stop(when + "the position, energy or forces of atom " + name(totals.site) +
                 " are not finite. Check the structure, or shorten the time step.");
        stop(when + taut_potential_error());
    }

    std::string charge_, multiplicity_;
    std::unique_ptr<taut_potential, void (*)(taut_potential*)> potential_{nullptr, taut_potential_close};
    std::vector<double> virials_;
    bool warned_ = false;
};

// What LAMMPS reads when a plugin registers a style. The header that declares it is not always installed.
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

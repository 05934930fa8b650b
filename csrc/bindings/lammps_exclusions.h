// Detects how LAMMPS leaves pairs out of a neighbour list. A pair potential then only loses those pairs' terms,
// but a many-body potential takes each atom for one with fewer neighbours, and gives it a wrong energy.
#pragma once

#include <string>

#include "atom.h"
#include "group.h"
#include "neigh_list.h"
#include "neighbor.h"

namespace taut_lammps {

using namespace LAMMPS_NS;

// Returns the bits of the groups that are excluded from all atoms. This is how fix gcmc tries a deletion.
inline int absent_groups(const Neighbor& neighbor) {
    constexpr int kAll = 1;
    int bits = 0;
    for (int k = 0; k < neighbor.nex_group; ++k) {
        if (neighbor.ex1_bit[k] == kAll) bits |= neighbor.ex2_bit[k];
        if (neighbor.ex2_bit[k] == kAll) bits |= neighbor.ex1_bit[k];
    }
    return bits & ~kAll;
}

// Looks at one rank's atoms after the list was built. Each method describes what it finds, or returns nothing.
struct Exclusions {
    Atom& atom;
    const Neighbor& neighbor;
    const Group& group;
    const int* types;     // Each site has one, which is zero for an absent atom.
    const int* elements;  // Each type has one, which is below zero if the model does not cover it.

    std::string of_bonded_atoms() const {
        if (atom.molecular == Atom::ATOMIC) return "";
        for (int level = 0; level < 3; ++level) {
            if (neighbor.special_flag[level + 1]) continue;
            for (int site = 0; site < atom.nlocal; ++site)
                if (covers(site) && has_bonded_partner(site, level))
                    return "special_bonds hides the 1-" + std::to_string(level + 2) + " neighbours of atom " +
                           std::to_string(atom.tag[site]) +
                           ", and a manybody potential needs them all. Use special_bonds lj/coul 1 1 1, or weights of "
                           "1e-50 if another pair style must leave bonded pairs out.";
        }
        return "";
    }

    std::string of_neigh_modify() const {
        const std::string what = excluded_by_command();
        if (what.empty()) return "";
        return "neigh_modify exclude " + what +
               " hides neighbours, and a manybody potential needs them all. Remove it. To keep two parts from "
               "interacting, give "
               "them different atom types and a taut each under pair_style hybrid.";
    }

    // Under pair_style hybrid, a later pair_coeff can hand a pair of the model's types to another style.
    std::string of_hybrid(const NeighList& list) const {
        for (int i = 1; list.ijskip && i <= atom.ntypes; ++i)
            for (int j = i; j <= atom.ntypes; ++j)
                if (list.ijskip[i][j] && elements[i] >= 0 && elements[j] >= 0)
                    return "the pair of types " + std::to_string(i) + " " + std::to_string(j) +
                           " belongs to another style, so the model does not see those neighbours. To add that style "
                           "to the model instead, use pair_style hybrid/overlay.";
        return "";
    }

   private:
    bool covers(int site) const { return elements[types[site]] >= 0; }

    template <class Condition>
    bool covers_any(const Condition& holds) const {
        for (int site = 0; site < atom.nlocal + atom.nghost; ++site)
            if (covers(site) && holds(site)) return true;
        return false;
    }
    bool covers_type(int type) const {
        return covers_any([&](int site) { return types[site] == type; });
    }
    bool covers_group(int bit) const {
        return covers_any([&](int site) { return atom.mask[site] & bit; });
    }

    bool has_bonded_partner(int site, int level) const {
        // A template's bonds are declared in headers that are not always installed.
        if (atom.molecular == Atom::TEMPLATE) return atom.nbonds && atom.molindex[site] >= 0;
        for (int k = level ? atom.nspecial[site][level - 1] : 0; k < atom.nspecial[site][level]; ++k)
            if (const int partner = atom.map(atom.special[site][k]); partner >= 0 && covers(partner)) return true;
        return false;
    }

    std::string excluded_by_command() const {
        for (int k = 0; k < neighbor.nex_type; ++k)
            if (covers_type(neighbor.ex1_type[k]) && covers_type(neighbor.ex2_type[k]))
                return "type " + std::to_string(neighbor.ex1_type[k]) + " " + std::to_string(neighbor.ex2_type[k]);
        for (int k = 0; k < neighbor.nex_group; ++k)
            if (covers_group(neighbor.ex1_bit[k]) && covers_group(neighbor.ex2_bit[k]))
                return std::string("group ") + group.names[neighbor.ex1_group[k]] + " " +
                       group.names[neighbor.ex2_group[k]];
        for (int k = 0; k < neighbor.nex_mol; ++k)
            if (covers_group(neighbor.ex_mol_bit[k]))
                return std::string(neighbor.ex_mol_intra[k] ? "molecule/intra " : "molecule/inter ") +
                       group.names[neighbor.ex_mol_group[k]];
        return "";
    }
};

}  // namespace taut_lammps

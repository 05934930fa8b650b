/* The potential for a simulation code that has its own neighbour list and ghost atoms. It uses one thread and no
   Python. This interface is private to taut: the LAMMPS pair style is compiled again whenever it changes. */
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct taut_potential taut_potential;

typedef struct {
    int sites;               /* Owned atoms and ghosts. */
    const double* positions; /* Three a site. */
    const int* types;
    int type_count;
    const int* elements; /* By type, from 0 to type_count - 1; below zero for a type that takes no part. */

    int centres; /* A full list, with or without a skin. Its entries are trusted to be sites. */
    const int* centre_sites;
    const int* counts;        /* By site. */
    const int* const* listed; /* By site. */
    int index_mask;

    /* All added to, by site; ghosts' shares are for the caller to send home. The last two may be null. */
    double *forces, *energies;
    double* virials; /* Nine, row-major: minus the offset times the gradient, at the far end of each edge. */
} taut_frame;

enum { TAUT_FINE, TAUT_COINCIDENT, TAUT_NOT_FINITE, TAUT_FAILED = -1 };

typedef struct {
    double energy, virial[6];    /* xx, yy, zz, xy, xz, yz */
    int site, other;             /* Where a fault is. */
    int novel_site, novel_other; /* A pair closer than any that the model was trained on, */
    double novel_distance;       /* if this is not zero. */
} taut_totals;

/* From what `python -m taut.potential.lammps.emit` prints. Returns null on failure. */
taut_potential* taut_potential_open(const char* bytes, size_t size);
void taut_potential_close(taut_potential*);
double taut_potential_cutoff(const taut_potential*);
/* Returns one of the TAUT_ codes. */
int taut_potential_compute(taut_potential*, const taut_frame*, taut_totals*);
/* Runs a program and returns what it printed, which is empty if it failed. Returns null if it could not be tried.
   `command` ends with a null pointer. The bytes last until this thread's next call. */
const char* taut_output_of(const char* const* command, size_t* size);
/* Returns why this thread's last call returned null or TAUT_FAILED. */
const char* taut_potential_error(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

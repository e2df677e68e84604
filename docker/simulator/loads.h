/* Puts loads on a node. gpu-load and libgpu-load.so share it, so nothing here exits: a function that
 * fails says why on stderr. */
#pragma once

#include "state.h"

enum { MAX_UNITS = MAX_GPUS * SLICES };

/* Fills `units` with what CUDA would show this process, in its order. Returns their number, or -1. */
int choose_units(const struct state *state, struct unit units[MAX_UNITS]);

/* Sets the load's rates. `wanted` has every rate but PCIE_TX and NVLINK_RX, and its POWER is the
 * whole GPU's. Where one is false in `given`, it follows from the others. */
void set_rates(const struct state *state, struct load *load, bool has_peers,
               const double wanted[RATES], const bool given[RATES]);

/* Makes the load a wait in a collective: its counters are those of a wait, whatever its power. */
void set_waiting(double wanted[RATES], bool given[RATES]);

/* Starts copies of `drafts` now, and returns the first, or NULL. A load that is not a burst ends when
 * the calling thread does, if `duration` has not passed by then. */
struct load *start_loads(struct state *state, const struct load *drafts, int count, usec duration);

/* Says whether `mib` for this load fits beside the other loads on its unit that start before `last`. */
bool memory_fits(struct state *state, const struct load *own, double mib, const struct load *last);

"""The readings of a GPU whose kernel only waits, as a rank's does in a collective that has hung.

The summary, `pymon top` and the guard all go by these, each with further evidence of its own.
"""

PINNED_PCT = 95.0  # The waiting kernel keeps the GPU's utilisation at least this high.
MEMORY_AT_REST_PCT = 1.0
MOST_POWER = 0.3  # Of the limit, where the GPU's working power is not known
FLAT = 0.12  # Real work makes the power vary by more than this share.
IDLE_CLOCK_MHZ = 450.0  # At such a clock, real work draws little power too.

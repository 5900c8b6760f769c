"""The constants that the kernels share with their callers."""

# A diagnostic is (kind, centre, node, element).
KINK, SINGULARITY, OVERFLOW, NEAR_POLE = range(4)

# What the series in a buffer say about the true ones.
PARTLY_KNOWN, KNOWN_TO_ORDER, KNOWN_EXACTLY = range(3)

# The mode of a run. By default a unit on a kink takes the right side, and a tie the first maximum.
RECORD_SIDES = 1  # take the side of the argument's first non-zero term, and write it down
REPLAY_SIDES = 2  # take the sides that were written down
PERTURB_SEEDS = 4  # multiply seed r of each smooth function by 1 + (1 + r²) · SEED_PERTURBATION

SEED_PERTURBATION = 2.0**-36

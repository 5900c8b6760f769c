"""Taylor expansion at many centres on a GPU, beside both JAX methods: python benchmarks/gpu.py

It needs the `cuda` extra and JAX with CUDA. `--seed N` draws other random cases.
"""

import argparse
import os
from functools import partial
from math import comb

import numpy as np
from cases import STANDARD, draw_cases
from expansion import build_jax_methods
from timing import measure_best_time, print_table, time_once

import polycast as pc
from polycast.polynomial.terms import get_degree_slice

CENTER_COUNTS = 16384, 128, 512, 1024  # for the first four standard cases
DRAWN_COEFFICIENTS = 500_000  # centres × terms of a random case


def compute_error(case, model, centers, actual):
    """The largest difference from the CPU, relative to each degree's largest coefficient."""
    expected = pc.taylor(model, centers, case.order).coefficients
    degrees = (get_degree_slice(case.sizes[0], degree) for degree in range(case.order + 1))
    differences = np.abs(actual - expected)
    return max(
        (differences[:, terms].max((1, 2)) / np.abs(expected[:, terms]).max((1, 2))).max()
        for terms in degrees
    )


def measure_case(case, center_count):
    import jax
    import torch

    model, centers = case.model(), case.centers(center_count)
    on_device = torch.tensor(centers, device="cuda")
    expand = partial(pc.taylor, model, on_device, case.order, device="cuda")
    first_seconds, result = time_once(expand)
    error = compute_error(case, model, centers, result.coefficients.cpu().numpy())
    seconds, peer_seconds = measure_best_time(expand), {}
    for name, (method, compute_peer_error) in build_jax_methods(case).items():
        compiled, x = jax.jit(jax.vmap(method)), jax.device_put(centers)
        answer = jax.tree.map(lambda array: np.asarray(array[-1]), compiled(x))
        if not (difference := compute_peer_error(answer, result[-1])) < 1e-9:
            raise SystemExit(f"{case}: polycast and JAX {name} differ by {difference:.1e}")
        peer_seconds[name] = measure_best_time(lambda f=compiled, x=x: jax.block_until_ready(f(x)))
    nested = peer_seconds["nested"] * 1e3 if "nested" in peer_seconds else "not run"
    times = nested, peer_seconds["jet"] * 1e3, seconds * 1e3
    return case, center_count, *times, min(peer_seconds.values()) / seconds, first_seconds, error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2027)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jobs = list(zip(STANDARD, CENTER_COUNTS, strict=False))
    for case in draw_cases(parser.parse_args().seed, 4):
        jobs.append((case, DRAWN_COEFFICIENTS // comb(case.sizes[0] + case.order, case.order)))
    header = ["case", "centres", "JAX nested, ms", "JAX jet, ms", "polycast, ms", "ratio"]
    print_table([*header, "first call, s", "error"], (measure_case(*job) for job in jobs))


if __name__ == "__main__":
    main()

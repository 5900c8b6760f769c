"""Taylor expansion beside both JAX methods: python benchmarks/expansion.py [section ...]

Sections: standard, drawn, centres, start, memory. `--seed N` draws other random cases, and
`--only TEXT` keeps the cases whose description holds it.
"""

import argparse
import math
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from cases import STANDARD, Case, draw_cases
from timing import measure_best_time, print_table, run_process

# JAX's nested method builds the full tensor at every layer. Past this many entries it is more than
# 100 times slower than its jet method on these cases, or exhausts the memory.
NESTED_ENTRIES = 5e7
ROUND_COUNT = 4


def build_jax_methods(case):
    """{name: (function of one centre, check of its answer against a polynomial)}."""
    import jax
    from jax.experimental.jet import jet

    jax.config.update("jax_enable_x64", True)
    jnp, order, inputs = jax.numpy, case.order, case.sizes[0]
    network = case.network(
        {
            "tanh": jnp.tanh,
            "sin": jnp.sin,
            "sigmoid": jax.lax.logistic,
            "softplus": lambda x: jnp.log1p(jnp.exp(x)),
            "silu": lambda x: x * jax.lax.logistic(x),
        }
    )
    # One direction per term of the top degree. Interpolating the mixed terms is not charged.
    directions = np.random.default_rng(2).normal(
        size=(math.comb(inputs + order - 1, order), inputs)
    )

    def compute_jets(x):
        def expand_along(v):
            return jet(network, (x,), ((v, *[jnp.zeros_like(v)] * (order - 1)),))[1]

        return jax.vmap(expand_along)(directions)

    def compute_jet_error(answer, p):
        from polycast.polynomial.terms import get_degree_slice

        monomials, errors = p.monomials(p.center + directions[:20]), []
        for degree, derivatives in enumerate(answer, 1):
            rows = get_degree_slice(inputs, degree)
            own = monomials[:, rows] @ p.coefficients[rows] * math.factorial(degree)
            errors.append(compute_relative_error(own, derivatives[:20]))
        return max(errors)

    nested = jax.jacrev(network)
    for _ in range(order - 1):
        nested = jax.jacfwd(nested)
    methods = {"jet": (compute_jets, compute_jet_error)}
    if order <= 7 and inputs ** (order - 1) * case.sizes[-1] * sum(case.sizes) < NESTED_ENTRIES:
        methods["nested"] = (
            nested,
            lambda answer, p: compute_relative_error(p.derivative_tensor(order), answer),
        )
    return methods


def compute_relative_error(own, peer):
    return float(np.abs(own - peer).max() / np.abs(peer).max())


def time_contestants(case, at):
    """Seconds for polycast, and for each JAX method by name, with the answers checked.

    They take turns, because a shared machine's speed drifts.
    """
    import jax

    import polycast as pc

    model, is_batch = case.model(), at.ndim == 2
    calls = {"polycast": partial(pc.taylor, model, at, case.order)}
    result, methods = calls["polycast"](), build_jax_methods(case)
    p, x = result[-1] if is_batch else result, jax.device_put(at)
    for name, (method, error) in methods.items():
        compiled = jax.jit(jax.vmap(method) if is_batch else method)
        answer = jax.tree.map(lambda a: np.asarray(a[-1] if is_batch else a), compiled(x))
        if not (difference := error(answer, p)) < 1e-9:
            raise SystemExit(f"{case}: polycast and JAX {name} differ by {difference:.1e}")
        calls[name] = lambda compiled=compiled: jax.block_until_ready(compiled(x))
    rounds = [
        {name: measure_best_time(call, 0.15, 1) for name, call in calls.items()}
        for _ in range(ROUND_COUNT)
    ]
    times = {name: min(times_by_name[name] for times_by_name in rounds) for name in calls}
    return times.pop("polycast"), times


def measure_matrix_peak():
    """Multiply-adds per second in a large float64 matrix product."""
    a = np.random.default_rng(0).normal(size=(1536, 1536))
    return 1536**3 / measure_best_time(lambda: a @ a)


def compare_one_center(cases):
    from polycast.expansion.plan import get_expansion_plan

    ratios, rows = [], []
    for case in cases:
        own, peer = time_contestants(case, case.centers(1)[0])
        ratios.append(min(peer.values()) / own)
        strategy = get_expansion_plan(case.model().graph, case.order).strategy
        nested = peer["nested"] * 1e3 if "nested" in peer else "not run"
        times = [nested, peer["jet"] * 1e3, own * 1e3, ratios[-1]]
        rows.append(
            [
                case,
                *times,
                strategy.forward_degree,
                strategy.cost.multiply_adds / 1e6,
                strategy.cost.multiply_adds / own,
            ]
        )
    peak = measure_matrix_peak()  # last, because BLAS threads spin for a while afterwards
    header = ["case", "JAX nested, ms", "JAX jet, ms", "polycast, ms", "ratio", "forward degree"]
    print_table(
        [*header, "million multiply-adds", "of peak"],
        ([*measure_row[:-1], f"{measure_row[-1] / peak:.0%}"] for measure_row in rows),
    )
    print(f"Geometric mean {geometric_mean(ratios):.1f}, least {min(ratios):.1f}.", end=" ")
    print(f"Matrix-product peak {2 * peak / 1e9:.0f} GFLOP/s.\n")


def time_dense_arithmetic(case, center_count):
    """Seconds that NumPy takes for the matrix products and activations alone.

    The products have the rows of the cheaper of a forward and a half-order pass.
    """
    inputs, outputs, order = case.sizes[0], case.sizes[-1], case.order
    half_order_rows = math.comb(inputs + order // 2, inputs)
    half_order_rows += outputs * math.comb(inputs + (order - 1) // 2, inputs)
    row_count = center_count * min(math.comb(inputs + order, inputs), half_order_rows)
    rng, calls = np.random.default_rng(0), []
    for weights, _ in case.layers()[1:]:
        series = rng.normal(size=(row_count, len(weights)))
        product = np.empty((row_count, weights.shape[1]))
        calls.append(partial(np.matmul, series, weights, out=product))
        calls.append(partial(np.tanh, series[:center_count], out=series[:center_count].copy()))
    return sum(measure_best_time(call, 0.02) for call in calls)


def compare_many_centers(cases):
    timings = [time_contestants(case, case.centers(1000)) for case in cases]
    rows = []
    for case, (own, peers) in zip(cases, timings, strict=True):  # last, because BLAS threads spin
        peer, arithmetic = min(peers.values()), time_dense_arithmetic(case, 1000)
        rows.append([case, peer * 1e3, own * 1e3, peer / own, arithmetic * 1e3])
    print_table(["1,000 centres", "JAX, ms", "polycast, ms", "ratio", "NumPy arithmetic, ms"], rows)


def run_in_new_process(statement, case):
    script = f"from expansion import *; case = {case!r}; at = case.centers(1)[0]; {statement}"
    return run_process([sys.executable, "-c", script], cwd=Path(__file__).parent)


def compare_startup(cases):
    def measure_row(case):
        call = "import polycast as pc; pc.taylor(case.model(), at, case.order)"
        own = min(run_in_new_process(call, case)[0] for _ in range(3))
        call = "import jax; jax.block_until_ready(jax.jit(build_jax_methods(case)[{!r}][0])(at))"
        peer = min(
            run_in_new_process(call.format(name), case)[0] for name in build_jax_methods(case)
        )
        return case, peer, own, peer / own

    print_table(
        ["from a new process", "faster JAX method, s", "polycast, s", "ratio"],
        map(measure_row, cases),
    )


def measure_memory(cases):
    """The most that NumPy holds during a first call, which includes tables and packed weights."""
    call = (
        "import tracemalloc, polycast as pc; model = case.model(); "
        "pc.taylor(Case('', (2, 2, 2, 1), 3, case.activation).model(), 0, 3); tracemalloc.start(); "
        "pc.taylor(model, at, case.order); print(tracemalloc.get_traced_memory()[1])"
    )

    def measure_row(case):
        peak = int(run_in_new_process(call, case)[2])
        unit = math.comb(case.sizes[0] + case.order, case.order) * max(case.sizes) * 8
        return case, peak / 1e6, peak / unit

    print_table(
        ["case", "peak, MB", "in units of terms × widest layer × 8 bytes"], map(measure_row, cases)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*")
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    many_center_cases = [
        Case(name, sizes, order)
        for name, sizes in [("plane", (2, 32, 32, 2)), ("attitude", (6, 64, 64, 64, 3))]
        for order in range(1, 5)
    ] + [
        Case("narrow", sizes, order)
        for sizes in [(5, 48, 48, 2), (3, 40, 40, 40, 1)]
        for order in (1, 2)
    ]
    sections = {
        "standard": (compare_one_center, STANDARD),
        "drawn": (compare_one_center, draw_cases(options.seed)),
        "centres": (compare_many_centers, many_center_cases),
        "start": (compare_startup, STANDARD),
        "memory": (measure_memory, STANDARD),
    }
    for name in options.sections or sections:
        run, cases = sections[name]
        run([case for case in cases if options.only in str(case)])


if __name__ == "__main__":
    main()

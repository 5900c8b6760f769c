"""A function record's differential system, as steps that are solved one degree at a time."""

from functools import lru_cache
from typing import NamedTuple

from polycast.graph.functions import Function, Integral, Multiple
from polycast.polynomial.products import INTEGRAL, PRODUCT, SQUARE

# The arguments of `get_product_table`: variables, order, left degree, right degree, kind.
type TableKey = tuple[int, int, int, int, int]

ARGUMENT = "u"


class Step(NamedTuple):
    """out = factor · table(left, right) in the degrees 1 to `degree`; the constant is a seed."""

    out: str
    left: str
    right: str
    seed_row: int
    degree: int
    factor: float
    table: TableKey | None  # None if `degree` is 0


class System(NamedTuple):
    """The function is the series `result`, and its slope is `slope_factor` times `slope`."""

    steps: tuple[Step, ...]
    degree: int
    result: str
    slope: str
    slope_factor: float


def get_slope_series(function: Function) -> tuple[str, float]:
    """Return the name and factor of the series that is the function's derivative."""
    name, rule = next(iter(function.system.items()))
    return (rule.slope, rule.factor) if isinstance(rule, Integral) else (name, 0.0)


def get_seed_row(function: Function, name: str) -> int:
    """Return the index of a series' constant among the seeds, whose row 0 is the value."""
    return 1 + list(function.system).index(name)


def compute_series_degrees(
    function: Function, degree: int, slope_degree: int = -1
) -> dict[str, int]:
    """Return the degree that each series needs, for the function and its slope to have these."""
    pending = [(next(iter(function.system)), degree), (get_slope_series(function)[0], slope_degree)]
    degrees: dict[str, int] = {}
    while pending:
        name, required = pending.pop()
        if name == ARGUMENT or required <= degrees.get(name, -1):
            continue
        match rule := function.system[name]:
            case Integral() if required > 0:
                pending.append((rule.slope, required - 1))
            case Multiple() if required > 0:
                pending += [(rule.left, required), (rule.right, required)]
            case _:
                required = 0
        degrees[name] = required
    return degrees


@lru_cache(maxsize=256)
def build_system(
    function: Function, variable_count: int, argument_degree: int, degree: int, slope_degree: int
) -> System:
    """Return the steps that give function(u) to `degree` and its slope to `slope_degree`."""
    degrees = compute_series_degrees(function, degree, slope_degree)
    integrals, products = [], []
    for name, rule in function.system.items():
        if name not in degrees:
            continue
        row, top = get_seed_row(function, name), degrees[name]
        if isinstance(rule, Integral) and top > 0:
            table = variable_count, degree, argument_degree, degree, INTEGRAL
            integrals.append(Step(name, ARGUMENT, rule.slope, row, top, rule.factor, table))
        elif isinstance(rule, Multiple) and top > 0:
            left, right = (argument_degree if side == ARGUMENT else top for side in rule[:2])
            table = variable_count, top, left, right, SQUARE if rule.left == rule.right else PRODUCT
            products.append(Step(name, rule.left, rule.right, row, top, rule.factor, table))
        else:
            integrals.append(Step(name, ARGUMENT, ARGUMENT, row, 0, 0.0, None))
    # In each degree the integrals come first: they read only lower degrees.
    result = next(iter(function.system))
    return System((*integrals, *products), degree, result, *get_slope_series(function))

"""A result as an object of SymPy, PyTorch, JAX or numpy.polynomial."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats
from polycast.base.errors import InputError, TooLargeError, import_extra
from polycast.export.listings import list_terms
from polycast.export.programs import MAX_VALUES, build_vector_code
from polycast.ir.lowering import check_export_size
from polycast.ir.vector_code import NUMPY_OPERATORS
from polycast.polynomial.box import get_box_bounds
from polycast.polynomial.calculus import recenter, require_one_piece
from polycast.polynomial.magnitudes import bound_radii, bound_sum, bound_terms
from polycast.polynomial.representation import Representation

if TYPE_CHECKING:
    import jax
    import torch
    from sympy import Expr, Matrix

MAX_SYMPY_TERMS = 200_000
MAX_AXES = 32
MAX_CANCELLATION = 1e6  # how much larger the terms may become when written about 0


def to_sympy(p: Representation, symbols: Sequence[Expr] | None) -> Matrix:
    sympy = import_extra("sympy", "sympy")
    p.reject_stages("to_sympy", allowed=["rotation", "union", "clip"])
    symbols = list(map(sympy.Symbol, p.input_names)) if symbols is None else symbols
    x = z = np.array(symbols, dtype=object).ravel().tolist()
    if len(x) != p.n_inputs or not all(isinstance(entry, sympy.Expr) for entry in x):
        raise InputError(f"Give {p.n_inputs} SymPy symbols or expressions, one per input.")
    check_export_size(int(np.count_nonzero(p.coefficients)), MAX_SYMPY_TERMS)
    exponents, coefficients = list_terms(p)

    def convert(value: float) -> Expr:
        is_integer = value.is_integer() and abs(value) < 2**53
        return sympy.Integer(int(value)) if is_integer else sympy.Float(value, 17)  # every bit

    def build_outputs(piece: int) -> Iterator[Expr]:
        offsets = [z[i] - convert(center) for i, center in enumerate(p.centers[piece])]
        factors = [[offsets[i] ** int(row[i]) for i in np.flatnonzero(row)] for row in exponents]
        for j, column in enumerate(coefficients[piece].T):
            y = sympy.Add(
                *(sympy.Mul(convert(column[t]), *factors[t]) for t in column.nonzero()[0])
            )
            for limit, operator in (
                [] if p.clip is None else zip(p.clip[:, j], limiters, strict=True)
            ):
                y = operator(y, convert(limit), evaluate=False) if np.isfinite(limit) else y
            yield y

    limiters = sympy.Max, sympy.Min
    if p.rotation is not None:
        shifted = [
            entry - convert(value) for entry, value in zip(x, p.rotation.origin, strict=True)
        ]
        z = [
            sympy.Add(*map(sympy.Mul, map(convert, row), shifted, strict=True))
            for row in p.rotation.matrix
        ]
    if p.region is None or p.corners is not None:
        return sympy.Matrix(list(build_outputs(0)))
    box_tests = (
        sympy.And(*(v >= convert(a) for v, a in zip(x, lower, strict=True)),
                  *(v <= convert(b) for v, b in zip(x, upper, strict=True)), evaluate=False)
        for lower, upper in zip(*get_box_bounds(p.region), strict=True)
    )  # fmt: skip
    conditions, pending = {}, [(0 if p.n_pieces > 1 else -1, [sympy.Or(*box_tests)])]
    while pending:
        node, tests = pending.pop()
        if node < 0:
            conditions[-1 - node] = sympy.And(*tests, evaluate=False)
            continue
        assert p.tree is not None
        value, threshold = z[p.tree.axes[node]], convert(p.tree.thresholds[node])
        left, right = p.tree.children[node]
        pending += [(left, [*tests, value < threshold]), (right, [*tests, value >= threshold])]
    by_output = zip(*map(build_outputs, conditions), strict=True)
    cases = (zip(outputs, conditions.values(), strict=True) for outputs in by_output)
    return sympy.Matrix([sympy.Piecewise(*pairs, evaluate=False) for pairs in cases])


def to_torch(p: Representation, extrapolate: bool) -> torch.nn.Module:
    import_extra("torch", "torch")
    from polycast.export.torch_module import PolynomialModule

    return PolynomialModule(p, extrapolate)


def to_jax(p: Representation, extrapolate: bool) -> Callable[[ArrayLike], jax.Array]:
    import_extra("jax", "jax")
    import jax
    from jax import numpy as jnp

    code = build_vector_code(p, can_index=True, slack=None if extrapolate else 0.0)
    operators: dict[str, Callable[..., jax.Array]] = dict(NUMPY_OPERATORS)
    operators |= {
        "minimum": jnp.minimum,
        "maximum": jnp.maximum,
        "concatenate": lambda *values: jnp.concatenate(values, axis=-1),
        "rows": lambda table, index: jnp.asarray(table)[index[..., 0]],
    }

    def evaluate(x: ArrayLike) -> jax.Array:
        if not jax.config.jax_enable_x64:
            raise InputError(
                "JAX computes in float32, which voids the error bound. First call "
                'jax.config.update("jax_enable_x64", True).'
            )
        points = jnp.asarray(x, jnp.float64)
        if points.shape[-1:] != (p.n_inputs,):
            raise InputError(f"x has shape {points.shape}; expected (..., {p.n_inputs}).")
        y, outside = code.run(operators, points, code.constants)
        return y if outside is None else jnp.where(outside > 0, jnp.nan, y)

    return evaluate


def to_numpy(p: Representation) -> list[np.polynomial.Polynomial | Floats]:
    p.reject_stages("to_numpy", allowed=["union"])
    require_one_piece(p, "numpy.polynomial", "Convert the polynomial of each of its `pieces`.")
    if p.n_inputs == 1:  # the map from `domain` to `window` subtracts the centre
        center, columns = p.centers[0, 0], p.to_dense().coefficients[0].T
        window = np.array([-1, 1]) * (abs(center) or 1)
        return [np.polynomial.Polynomial(column, window + center, window) for column in columns]
    if p.n_inputs > MAX_AXES:
        raise TooLargeError(f"An array has at most {MAX_AXES} input axes. Use export('python').")
    length = 2 if p.terms.multilinear else p.order + 1
    check_export_size(length**p.n_inputs * p.n_outputs, MAX_VALUES)
    radii = (
        np.ones_like(p.centers) if p.box is None else bound_radii(p.centers, *p.get_piece_bounds())
    )
    centered_size, uncentered_size = (
        bound_sum(bound_terms(p.terms, p.coefficients, extent))
        for extent in (radii, radii + 2 * np.abs(p.centers))
    )
    if (uncentered_size > MAX_CANCELLATION * centered_size).any():
        raise InputError(
            "NumPy's arrays are in powers of x, and this centre is so far from 0 that they would "
            "lose most digits. Use export('python'), which keeps the centre."
        )
    exponents, coefficients = list_terms(recenter(p, np.zeros_like(p.centers)))
    tensors = np.zeros((p.n_outputs, *[length] * p.n_inputs))
    tensors[:, *exponents.T] = coefficients[0].T
    return list(tensors)

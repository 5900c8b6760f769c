"""The symbolic tensor against NumPy: each expression runs on arrays and on tensors."""
# ruff: noqa: E501

import copy
import string

import numpy as np
import pytest
import scipy.special as special

import polycast as pc
from polycast.graph.evaluate import evaluate_graph
from polycast.graph.nodes import Elementwise, Linear
from polycast.tracing.tensor import RULES, create_input_tensors, finish_graph

C = np.random.default_rng(1).normal(size=(4, 4))
NAMES = {"np": np, "special": special, "C": C, "copy": copy}


def assert_like_numpy(function, shapes, seed=0, tolerance=1e-12):
    tensors = create_input_tensors([*shapes, ()])  # one more input, in case the others are empty
    result = function(*tensors[:-1])
    graph = finish_graph(tensors[0].builder, [result, tensors[-1]])
    rng = np.random.default_rng(seed)
    for _ in range(3):
        arrays = [rng.normal(size=shape) for shape in shapes]
        point = np.concatenate([*(a.ravel() for a in arrays), [0.0]])
        expected = np.asarray(function(*arrays), dtype=float)
        assert tensors[0].lift(result).shape == expected.shape
        actual = evaluate_graph(graph, point[None])[0, :-1]
        np.testing.assert_allclose(actual, expected.ravel(), rtol=tolerance, atol=tolerance)


# x is (3, 4), v is (4,), m is (4, 4) and s is a single number.
EXPRESSIONS = """
x + v; 2 - x; x - v; -x; +x; x * v; x / v; 3 / x; x / 3; x * [1, 2, 3, 4]; [1, 2, 3, 4] - x
x.T * x.T; np.tanh(x.T) + C[:, :3]; x[::-1, ::-1] * x; np.sin(v[[2, 0, 3, 1]]); np.sin(v[[0, 1, 1, 3]])
x**2; x**5; x**-3; x**0; x**1; abs(x) ** 0.5; abs(x) ** -1.7; 2.0**x; abs(v) ** x; x ** [0, 1, 2, 3]
np.square(x); np.cbrt(x); np.tan(x); np.arctan2(x, v); np.arctan2(1.0, v); np.hypot(x, [1, 2, 3, 4])
np.exp(x); np.expm1(x); np.exp2(x); np.log(x * x); np.log2(x * x); np.log10(x * x); np.log1p(x * x)
np.sqrt(x * x); np.reciprocal(x); np.cos(x); np.sinh(x); np.cosh(x); np.arctan(x); np.arcsinh(x)
np.arcsin(np.sin(x) / 2); np.arccos(np.sin(x) / 2); np.arctanh(np.tanh(x)); np.arccosh(2 + x * x)
np.fabs(x); np.float_power(x, 2); np.conjugate(x); np.real(x); x.real; np.logaddexp(x, v)
np.deg2rad(x); np.radians(x); np.rad2deg(x); np.degrees(x); np.polyval([1, -2, 3], x); np.polyval(v, 2)
np.interp(x, [-1, 0, 0.5], [3, 1, 2]); np.interp(s, [-1, 0, 1, 2], v)
special.expit(x); special.erf(x); special.erfc(x); special.ndtr(x); special.log_expit(x)
special.logit(special.expit(x)); special.exp10(x); special.exp2(x); special.cbrt(x)
special.expm1(x); special.log1p(x * x)
x > v; x < np.inf; x >= 0; 0.3 < x; x <= v; x == x; x != v; ~(x > 0); (x > 0) & (v > 0); (x > 0) | (v > 0)
(x > 0) ^ (v > 0); (x > 0) == (v > 0); (x > 0) + (v > 0); (x > 0) * 1.0 + (v > 0); (x > 0).sum()
np.logical_and(x, np.maximum(v, 0)); np.logical_or(np.maximum(x, 0), [0, 2, 0, 0]); np.logical_not(x)
x.argmax(); np.argmin(x, 1); np.isfinite(x); np.isnan(x) | np.isinf(np.tanh(x)); np.nan_to_num(x)
np.sinc(x); special.xlogy(x, 1 + x * x); special.xlog1py(x, x * x); special.exprel(x)
np.logical_xor(np.maximum(x, 0), 3); np.maximum(x, 0).astype(bool); (x > 0).astype(int) + (x > 0)
np.any(x > 1, 0); np.all(x > -1, axis=1); np.all(np.maximum(x, 0), 0); np.astype(x, float)
np.sign(x); np.sign(0 * x); np.heaviside(x, 0.3); np.heaviside(0 * x, 0.3); np.copysign(x, v)
np.where(x > 0, x, v); np.where(np.maximum(x, 0) / 9, 1, v); np.where(C[0] > 0, x, 2); np.where(-x * x, 1, 2)
np.select([x > 1, x > 0], [v, 2 * x], -1); np.maximum(x, v); np.minimum(x, C[0]); np.maximum(0.2, x)
np.fmax(x, 0); np.fmin(x, 0.1); np.clip(x, -0.2, 0.5); x.clip(min=0); np.clip(x, 1, -1); np.clip(0.1, v, x)
np.clip(x, [-np.inf, 0, -1, 0], [0, np.inf, 1, 0.1]); np.clip(x, None, C[0]); np.sort(x); np.sort(x, None)
x.sum(); x.sum(0, keepdims=True); np.sum(x, dtype=np.float64); x.mean((0, 1)); x.prod(1); x.prod(0)
x.max(); np.amax(x, 0); x.min(-1); np.amin(x[:1], 0); x.var(0, ddof=1); x.std(); np.trace(m, 1); s.sum()
np.average(x, 1, [1, 2, 3, 4]); np.average(v, weights=v * v); np.average(x); x.cumsum(); np.cumprod(x, 1)
np.add.reduce(x); np.multiply.reduce(x, 1); np.maximum.reduce(x); np.minimum.reduce(x, axis=None)
np.diff(x); np.diff(x, 2, 0); np.diff(v, prepend=0, append=[1, 2]); np.diff(v, 9)
np.linalg.norm(x); np.linalg.norm(v, 1); np.linalg.norm(x, np.inf, 1); np.linalg.norm(v, 3)
np.linalg.norm(v, -np.inf); np.linalg.norm(np.maximum(v, 0), 0); np.linalg.vector_norm(x, ord=4)
x @ C; C @ v; v @ C; v @ v; x @ m; C[0] @ m; x @ [1, 2, 3, 4]; np.stack([C, -C]) @ m; m @ C[None, None]
np.linalg.matmul(x, v); x.dot(v); np.dot(2, x); np.dot(C, x.T[None]); np.inner(x, m); np.vdot(x, x)
np.vecdot(x, v); np.outer(v, x); np.linalg.outer(v, v); np.tensordot(x, x); np.tensordot(x, C, (1, 0))
np.tensordot(v, x, 0); np.kron(x, v); np.kron(np.eye(2), x); np.cross(v[:3], x.T); np.cross(x, x * x, axis=0)
np.linalg.cross(v[1:], np.array([0, 0, 1.0])); np.add.outer(v, x); np.subtract.outer(v, [1, 2])
np.multiply.outer(C, v); np.convolve(v, [1, 2]); np.convolve([1, 2], v, "same"); np.convolve(v, v[:3], "valid")
np.einsum("ii", m); np.einsum("ii->i", m); np.einsum("...j,jk", x, C); np.einsum("ij,jk,kl->li", C, C, m)
np.einsum("i,jk->i", v, C); np.einsum("i...,i...->...", x[:1], x); np.einsum(",i", 2.0, v)
np.linalg.det(m); np.linalg.det(m[:1, :1]); np.linalg.det(np.stack([m, m @ m])); np.linalg.matrix_power(m, 5)
np.linalg.matrix_power(m, 0); np.linalg.matrix_power(m + 9 * np.eye(4), -2)
x.reshape(2, -1); np.reshape(x, (4, 3), order="F"); x.ravel(); x.flatten("F"); x.transpose(1, 0); x.mT
np.transpose(x); x.swapaxes(0, 1); np.moveaxis(x, 0, 1); np.rollaxis(x, 1); np.matrix_transpose(x)
x[None].squeeze(); np.expand_dims(x, 1); np.broadcast_to(v, (2, 4)); np.broadcast_arrays(x, v)[1]
np.flip(x); np.fliplr(x); np.flipud(x); np.rot90(x); np.roll(x, 1, 1); np.tile(x, (2, 1)); x.repeat([1, 0, 2], 0)
x.take([1, 1], 1); np.take_along_axis(x, np.array([[1], [0], [3]]), 1); x.copy(); copy.deepcopy(x)
np.split(v, 2); np.array_split(v, 3)[0]; np.hsplit(x, 2); np.vsplit(x, 3); np.dsplit(x[None], 2)
x.diagonal(); np.delete(x, 1, 0); np.atleast_1d(s); np.atleast_2d(v); np.atleast_3d(x); x.tolist(); s.item()
np.lib.stride_tricks.sliding_window_view(v, 2); x[[0, 2], 1:]; x[:, C[0] > 0]; x[[[0], [1]], [1, 2]]
np.concatenate([x, C]); np.concatenate([x, v], None); np.stack([v, C[0]], 1); np.hstack([v, 1, s])
np.vstack([x, v]); np.dstack([x, x]); np.column_stack([v, m]); np.append(v, s); np.append(x, C, 0)
np.insert(v, 1, 7.5); np.block([[m, C], [x, np.zeros((3, 4))]]); np.diag(v, -1); np.diag(m); np.tril(x); np.triu(m, 1)
np.pad(x, 1); np.pad(x, ((0, 1), (2, 0)), constant_values=1.5); np.pad(v, 3, "reflect"); np.pad(v, (1, 2), "edge")
np.zeros_like(x); np.ones_like(x, dtype=float); np.full_like(v, s); np.empty_like(x)[:0]; np.shape(x) + v[:2]
x * np.ndim(x) * np.size(x, 1); np.sin(np.asarray(x)); np.array([s, 1.0, v[0] * s]) * v[:3]; C @ np.asarray(v)
np.sqrt(np.asarray(v) ** 2).sum(); np.arctan2(np.asarray(v), s); sum(v); [[s, 1], [2, -s]]
x[:0] + v; np.sin(x[:0]); x[:0] * x[:0]; x[:0].sum(0); x[:0].prod(0); x[:0].max(1); x[:, :0] @ C[:0]
x[:0] @ C; x[:, :0] @ m[:0]; np.tensordot(x[:0], x[:0]); np.where(x[:0] > 0, 1, v); x[:0].cumsum(0); x[:0] ** 2
"""
CASES = [case.strip() for line in EXPRESSIONS.strip().splitlines() for case in line.split(";")]
SHAPES = [(3, 4), (4,), (4, 4), ()]


def as_function(expression):
    return eval(f"lambda x, v, m, s: {expression}", NAMES)


@pytest.mark.parametrize("expression", CASES)
def test_tensor_matches_numpy(expression):
    assert_like_numpy(as_function(expression), SHAPES, tolerance=1e-10)


def test_cases_cover_every_rule(monkeypatch):
    unused = set(RULES) - {np.linalg.solve, np.linalg.inv}  # these have their own test

    def wrap_rule(key, rule):
        return lambda *args, **kwargs: (unused.discard(key), rule(*args, **kwargs))[1]

    for key, rule in RULES.items():
        monkeypatch.setitem(RULES, key, wrap_rule(key, rule))
    for expression in CASES:
        as_function(expression)(*create_input_tensors(SHAPES))
    assert not unused


@pytest.mark.parametrize("n", [1, 2, 3, 4, 7])
def test_solve_needs_no_pivot(n):
    shift = 4 * np.eye(n)[::-1]

    def solutions(m, b):
        matrix = m * (1 - np.eye(n)) + shift  # zeros on the diagonal
        return np.hstack([
            np.linalg.solve(matrix, b[:, 0])[:, None], np.linalg.solve(shift + 1, b),
            np.linalg.solve(np.stack([matrix, matrix.T]), b)[1], np.linalg.inv(matrix),
        ])  # fmt: skip

    assert_like_numpy(solutions, [(n, n), (n, 2)], tolerance=1e-11)


def test_setitem_writes_through_views_only():
    def function(x):
        row, column, entry, picked, power = x[0], x.T[1], x[2, 2], x[[1]], x**1
        alias = entry
        row += 1
        column *= row[:3]
        alias -= 5
        picked /= 2
        power[0] = 0
        x[1:, 2:] = [[entry, 1], [2, alias]]
        x[x < -0.5] = 7
        np.tanh(x[2], out=x[1])
        mask = np.zeros_like(x, dtype=bool)
        mask[0] = x[0]
        total = np.ones(4)
        total += x[0]
        return np.vstack([x, picked, power, ~mask, total])

    assert_like_numpy(function, [(3, 4)])


MOVES = [
    lambda a, rng: a.transpose(rng.permutation(a.ndim)),
    lambda a, rng: a.reshape(rng.permutation(a.shape)),
    lambda a, rng: a[rng.integers(len(a), size=len(a))],
    lambda a, rng: a[rng.permutation(len(a))],
    lambda a, rng: np.concatenate([a[1:], np.zeros_like(a[:1])]),
    lambda a, rng: a * rng.normal(size=a.shape[rng.integers(4) :]),
    lambda a, rng: a + rng.normal(size=a.shape[rng.integers(4) :]),
    lambda a, rng: np.sin(a) - a[:, :1],
    lambda a, rng: np.tanh(a) * np.cos(a[..., ::-1]),
    lambda a, rng: a @ rng.normal(size=(a.shape[-1], rng.integers(1, 4))),
    lambda a, rng: np.maximum(a, a.mean(rng.integers(3), keepdims=True)),
    lambda a, rng: (a + 1) + (np.sin(a) + 2) + a,
]


@pytest.mark.parametrize("seed", range(40))
def test_tensor_matches_numpy_on_random_programs(seed):
    def program(a):
        rng = np.random.default_rng(seed)
        for choice in rng.integers(len(MOVES), size=12):
            a = MOVES[choice](a, rng)
        return a

    assert_like_numpy(program, [(2, 3, 4)], seed)


@pytest.mark.parametrize("seed", range(40))
def test_einsum_matches_numpy_on_random_subscripts(seed):
    rng = np.random.default_rng(seed)
    lengths = dict(zip(string.ascii_lowercase, rng.integers(1, 4, size=4), strict=False))
    inputs = [rng.choice(list(lengths), rng.integers(4)) for _ in range(rng.integers(1, 4))]
    used = sorted({letter for letters in inputs for letter in letters})
    output = rng.permutation(used)[: rng.integers(len(used) + 1)]
    subscripts = ",".join(map("".join, inputs)) + ("->" + "".join(output)) * (seed % 3 > 0)
    shapes = [tuple(lengths[letter] for letter in letters) for letters in inputs]
    constants = [rng.normal(size=shape) for shape in shapes]
    is_free = (rng.random(len(shapes)) < 0.4) | (np.arange(len(shapes)) == seed % len(shapes))

    def contraction(*free):
        selected = zip(free, constants, is_free, strict=True)
        return np.einsum(subscripts, *(x if flag else c for x, c, flag in selected))

    assert_like_numpy(contraction, shapes, seed)


def test_builder_never_combines_constants():
    (x,) = create_input_tensors([(4,)])
    y = np.einsum("ij,jk,k->i", C, C, (x + 0.1) + 0.2)
    linear = [node for node in finish_graph(x.builder, [y]).nodes if isinstance(node, Linear)]
    stored = [m.weights for node in linear for _, m in node.terms]
    stored += [node.bias for node in linear if node.bias is not None]
    assert set(np.concatenate([array.ravel() for array in stored])) == {*C.ravel(), 1.0, 0.1, 0.2}


def test_builder_keeps_masked_entries_constant():
    (x,) = create_input_tensors([(3,)])
    y = np.append(x + np.array([1, -np.inf, 0]), [0, 2.5])
    expected = [np.nan, -np.inf, np.nan, 0, 2.5]
    np.testing.assert_array_equal(x.builder.get_constant_values(y.indices), expected)


def test_builder_reuses_repeated_value():
    (x,) = create_input_tensors([(2,)])
    graph = finish_graph(x.builder, [np.sin(x[0]) * x[1], np.sin(x[0])])
    assert sum(isinstance(node, Elementwise) for node in graph.nodes) == 1


@pytest.mark.parametrize(
    "expression",
    [
        "np.tile(x, (10**6, 10**6))", "np.repeat(x, 10**12)", "np.pad(x, 10**6)",
        "np.broadcast_to(s, (10**6, 10**6))", "np.zeros_like(x, shape=(10**6, 10**6))",
        "x[np.zeros((10**6, 1), int), np.zeros(10**6, int)]", "np.diag(v, 10**6)",
        "np.tile(s, 10**6)[:, None] + np.zeros(10**6)", "np.diag(np.tile(s, 10**6))",
        "np.tile(s, (1, 10**6)).take(np.zeros(10**6, int), 0)",
        "np.tile(s, (10**6, 1)) @ np.zeros((1, 10**6))", "np.linalg.det(np.tile(s, (40, 40)))",
        "np.concatenate([np.tile(s, 10**6)] * 10**4)",
    ],
)  # fmt: skip
def test_tensor_rejects_size_before_allocation(expression):
    with pytest.raises(pc.TooLargeError):
        as_function(expression)(*create_input_tensors(SHAPES))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("1 if s > 0 else 2", "control flow"), ("x[x > 0]", "index"), ("np.take(C, s)", "index"),
        ("np.floor(x)", "floor"), ("x.argsort()", "argsort"), ("x.astype(int)", "a cast"),
        ("np.add(x, 1, where=C[0] > 0)", "where="), ("x * 1j", "real"), ("x @ (C * 1j)", "real"),
        ("np.linalg.norm(m, 2)", "matrix norm"), ("np.pad(x, 1, 'mean')", "mean"),
    ],
)  # fmt: skip
def test_tensor_rejects_unsupported_operation(expression, message):
    with pytest.raises(pc.UnsupportedError, match=message):
        as_function(expression)(*create_input_tensors(SHAPES))


def test_tensor_rejects_operand_of_other_graph():
    with pytest.raises(pc.ModelError, match="earlier call"):
        create_input_tensors([(2,)])[0] * create_input_tensors([(2,)])[0]


@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_apply_graph_matches_evaluation(shape):
    def inner(x):
        return np.maximum(np.tanh(x @ C), x * x)[..., :3]

    (u,) = create_input_tensors([(4,)])
    graph = finish_graph(u.builder, [inner(u)])

    def outer(x):
        y = x[..., ::-1] * 2
        return np.sin(inner(y) if isinstance(x, np.ndarray) else y.apply_graph(graph))

    assert_like_numpy(outer, [shape])

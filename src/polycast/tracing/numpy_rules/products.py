"""Matrix products and contractions. Two constant matrices are never multiplied: that rounds."""

import math
import string
from collections import Counter
from typing import Any

import numpy as np

from polycast.tracing.numpy_rules.registry import as_operand, register_rule
from polycast.tracing.tensor import Operand, Tensor, multiply_dense, sum_weighted


@register_rule(np.matmul, np.linalg.matmul)
def _matmul(a: Operand, b: Operand) -> Operand:
    a, b = as_operand(a), as_operand(b)
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        raise ValueError("a matrix product needs arrays, not single numbers")
    if a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        return _matmul(a, b[:, None])[..., 0]
    if not isinstance(b, Tensor) and b.ndim == 2:
        return multiply_dense(a, b)
    if a.ndim == 1:
        return _matmul(a[None], b)[..., 0, :]
    if not isinstance(a, Tensor):
        return _matmul(b.mT, a.mT).mT
    if not isinstance(b, Tensor) and math.prod(b.shape[:-2]) == 1:
        return multiply_dense(a[(None,) * (b.ndim - a.ndim)], b.reshape(b.shape[-2:]))
    rows, columns = a[..., :, None, :], b.mT[..., None, :, :]
    if isinstance(b, Tensor):
        return sum_weighted(rows * columns, 1.0)
    return sum_weighted(rows, columns)


@register_rule(np.tensordot)
def _tensordot(a: Operand, b: Operand, axes: Any = 2) -> Operand:
    over_a, over_b = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    over_a, over_b = np.atleast_1d(over_a).tolist(), np.atleast_1d(over_b).tolist()
    count = len(over_a)
    a = np.moveaxis(as_operand(a), over_a, range(-count, 0))
    b = np.moveaxis(as_operand(b), over_b, range(count))
    left, inner, right = a.shape[: a.ndim - count], b.shape[:count], b.shape[count:]
    if a.shape[len(left) :] != inner:
        raise ValueError(f"cannot contract shapes {a.shape} and {b.shape}")
    rows, depth, columns = map(math.prod, (left, inner, right))
    return (a.reshape(rows, depth) @ b.reshape(depth, columns)).reshape(left + right)


@register_rule(np.dot)
def _dot(a: Operand, b: Operand) -> Operand:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return np.multiply(a, b)
    return _tensordot(a, b, (-1, max(np.ndim(b) - 2, 0)))


register_rule(np.inner)(
    lambda a, b: _tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else _dot(a, b)
)
register_rule(np.vdot)(lambda a, b: np.ravel(a) @ np.ravel(b))
register_rule(np.vecdot)(lambda a, b: (a[..., None, :] @ b[..., None])[..., 0, 0])
register_rule(np.outer, np.linalg.outer)(lambda a, b: np.ravel(a)[:, None] * np.ravel(b))
for _ufunc in (np.add, np.subtract, np.multiply):
    register_rule((_ufunc, "outer"))(
        lambda a, b, f=_ufunc: f(np.reshape(a, np.shape(a) + (1,) * np.ndim(b)), b)
    )


@register_rule(np.kron)
def _kron(a: Operand, b: Operand) -> Operand:
    ndim = max(np.ndim(a), np.ndim(b))
    left, right = ((1,) * (ndim - np.ndim(x)) + np.shape(x) for x in (a, b))
    a = np.reshape(a, [n for length in left for n in (length, 1)])
    b = np.reshape(b, [n for length in right for n in (1, length)])
    return (a * b).reshape([m * n for m, n in zip(left, right, strict=True)])


@register_rule(np.cross, np.linalg.cross)
def _cross(a: Operand, b: Operand, *, axis: int = -1) -> Operand:
    a, b = np.moveaxis(as_operand(a), axis, -1), np.moveaxis(as_operand(b), axis, -1)
    if a.shape[-1] == b.shape[-1] == 2:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError("the cross product needs two vectors of length 2, or two of length 3")
    after, before = [1, 2, 0], [2, 0, 1]
    return np.moveaxis(a[..., after] * b[..., before] - a[..., before] * b[..., after], -1, axis)


@register_rule(np.convolve)
def _convolve(a: Operand, v: Operand, mode: str = "full") -> Operand:
    long, short = (as_operand(x) for x in ((a, v) if np.size(a) >= np.size(v) else (v, a)))
    n = len(short)
    padding = {"full": (n - 1, n - 1), "same": (n // 2, (n - 1) // 2), "valid": (0, 0)}[mode]
    return np.lib.stride_tricks.sliding_window_view(np.pad(long, padding), n) @ short[::-1]


@register_rule(np.einsum)
def _einsum(subscripts: Any, *operands: Operand, optimize: Any = False) -> Operand:
    """Start from a tensor, and take in next whichever operand leaves the smallest result."""
    if not isinstance(subscripts, str):
        raise ValueError("give einsum its subscripts as one string")
    arrays = [x if isinstance(x, Tensor) else np.asarray(x) for x in operands]
    inputs, output = _parse_subscripts(subscripts, [array.ndim for array in arrays])
    lengths: dict[str, int] = {}
    for letters, array in zip(inputs, arrays, strict=True):
        for letter, length in zip(letters, array.shape, strict=True):
            (lengths[letter],) = np.broadcast_shapes(lengths.get(letter, 1), length)
    rest = sorted(
        map(_take_diagonals, arrays, inputs, strict=False),
        key=lambda pair: not isinstance(pair[0], Tensor),
    )
    value, letters = rest.pop(0)

    def get_retained_letters(i: int) -> set[str]:
        later = output + "".join(theirs for j, (_, theirs) in enumerate(rest) if j != i)
        return set(letters + rest[i][1]) & set(later)

    while rest:
        best = min(
            range(len(rest)), key=lambda i: math.prod(lengths[c] for c in get_retained_letters(i))
        )
        retained = get_retained_letters(best)
        value, letters = _contract_operands((value, letters), rest.pop(best), retained, lengths)
    summed = [letter for letter in letters if letter not in output]
    value = _arrange_axes((value, letters), [*output, *summed], lengths)
    return np.sum(value, tuple(range(len(output), value.ndim))) if summed else value


def _parse_subscripts(subscripts: str, ndims: list[int]) -> tuple[list[str], str]:
    """Each operand's letters and the result's, with capital Greek letters for an ellipsis."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    inputs = left.split(",")
    named = Counter(left.replace("...", "").replace(",", ""))
    if len(inputs) != len(ndims) or not set(named) <= set(string.ascii_letters):
        raise ValueError(f"the subscripts {subscripts!r} do not describe {len(ndims)} operands")
    hidden = [n - len(s) + 3 if "..." in s else 0 for s, n in zip(inputs, ndims, strict=True)]
    ellipsis_letters = "".join(chr(ord("Α") + i) for i in range(max(hidden)))
    inputs = [
        s.replace("...", ellipsis_letters[len(ellipsis_letters) - n :])
        for s, n in zip(inputs, hidden, strict=True)
    ]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter, count in named.items() if count == 1))
    output = output.replace("...", ellipsis_letters)
    unknown = set(output) - set("".join(inputs))
    if list(map(len, inputs)) != ndims or unknown or len(set(output)) < len(output):
        raise ValueError(f"the subscripts {subscripts!r} do not fit operands with {ndims} axes")
    return inputs, output


def _take_diagonals(array: Operand, letters: str) -> tuple[Any, str]:
    """Take the diagonals, so that no letter appears twice."""
    for letter in dict.fromkeys(letters):
        while letters.count(letter) > 1:
            first = letters.index(letter)
            second = letters.index(letter, first + 1)
            if array.shape[first] != array.shape[second]:
                raise ValueError(f"the axes named {letter} differ in length")
            array = np.diagonal(array, 0, first, second)
            letters = letters.replace(letter, "", 2) + letter
    return array, letters


def _arrange_axes(
    operand: tuple[Any, str], requested: list[str], lengths: dict[str, int]
) -> Operand:
    """The operand with its axes in the order `requested`, broadcast along those that it lacks."""
    array, letters = operand
    missing = [letter for letter in requested if letter not in letters]
    present = [*letters, *missing]
    array = array.reshape(array.shape + (1,) * len(missing))
    array = array.transpose([present.index(letter) for letter in requested])
    return np.broadcast_to(array, [lengths[letter] for letter in requested])


def _contract_operands(
    left: tuple[Any, str], right: tuple[Any, str], retained: set[str], lengths: dict[str, int]
) -> tuple[Any, str]:
    """One batched matrix product that sums over every letter that is not `kept`."""
    batch = [c for c in left[1] if c in retained and c in right[1]]
    rows = [c for c in left[1] if c in retained and c not in batch]
    columns = [c for c in right[1] if c in retained and c not in batch]
    inner = [c for c in dict.fromkeys(left[1] + right[1]) if c not in retained]

    def stack(operand: tuple[Any, str], *groups: list[str]) -> Operand:
        array = _arrange_axes(operand, [letter for group in groups for letter in group], lengths)
        return array.reshape([math.prod(lengths[letter] for letter in group) for group in groups])

    product = stack(left, batch, rows, inner) @ stack(right, batch, inner, columns)
    letters = "".join(batch + rows + columns)
    return product.reshape([lengths[letter] for letter in letters]), letters

"""Rewriting the operands of an operation in the same inputs, pieces and terms."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polycast.base.arrays import as_names, format_list
from polycast.base.errors import InputError
from polycast.base.names import has_default_names, match_names, normalize_name
from polycast.polynomial.box import Box
from polycast.polynomial.calculus import recenter
from polycast.polynomial.representation import Representation
from polycast.polynomial.sparse_terms import SparseTermSet, pad_factors
from polycast.polynomial.term_set import DenseTermSet

_PIECE_FIELDS = "box", "tree", "union", "rotation", "cells", "overlap", "blend"


def align_operands(parts: Sequence[Representation]) -> list[Representation]:
    """Return the same functions with the same inputs, pieces and family of terms.

    Their orders may differ if the terms are dense.
    """
    frame = next((p for p in parts if p.tree is not None), parts[0])
    names = frame.input_names
    for p in parts:
        p.reject_stages("Arithmetic", allowed=["rotation", "union", "blend"])
        names = _merge_input_names(names, p.input_names)
        _require_same_domain(frame, p)
    _require_same_corners(parts)
    shared = {
        "input_names": names,
        "is_sampled": any(p.is_sampled for p in parts),
        "fixed_inputs": _merge_fixed_inputs(parts),
        "kinks": tuple(dict.fromkeys(kink for p in parts for kink in p.kinks)),
        "data_box": None if frame.tree is not None else _intersect_data_boxes(parts),
    }
    parts = _unify_terms(parts)
    if frame.tree is not None:
        parts = [p if p.tree is not None else recenter(p, frame.centers) for p in parts]
        shared |= {name: getattr(frame, name) for name in _PIECE_FIELDS}
    return [replace(p, **shared) for p in parts]  # type: ignore[arg-type]


def _unify_terms(parts: Sequence[Representation]) -> Sequence[Representation]:
    families = {(p.terms.variables, p.terms.multilinear) for p in parts}
    if all(isinstance(p.terms, DenseTermSet) for p in parts):
        return parts if len(families) == 1 else [p.to_dense() for p in parts]
    if any(p.tree is not None for p in parts):
        return [p.to_dense() for p in parts]
    width = max(p.order for p in parts)
    factors = np.concatenate([pad_factors(p.terms.list_factors(), width) for p in parts])
    multilinear = all(p.terms.multilinear for p in parts)
    terms, _ = SparseTermSet.from_factors(factors, range(parts[0].n_inputs), multilinear)
    return [p.with_terms(terms) for p in parts]


def _merge_input_names(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    """The default names match any others, except a default name elsewhere: x1 is never x0."""
    if first == second:
        return first
    default = as_names(None, len(first), "x")
    merged = second if first == default else first
    if default in (first, second):
        is_match = all(n == f"x{i}" or not re.fullmatch(r"x\d+", n) for i, n in enumerate(merged))
    else:
        is_match = list(map(normalize_name, first)) == list(map(normalize_name, second))
    if len(first) != len(second) or not is_match:
        raise InputError(
            f"These polynomials have different inputs: {format_list(first)} and "
            f"{format_list(second)}. Make both from the same variables, or give them the same "
            "names with `rename`."
        )
    if default not in (first, second):
        match_names(second, first, "The second operand")  # refuses different units
    return merged


def _merge_fixed_inputs(parts: Sequence[Representation]) -> dict[str, float]:
    """Return the fixed inputs on whose value all the parts that fix them agree."""
    fixed = {name: value for p in parts for name, value in p.fixed_inputs.items()}
    return {
        name: value
        for name, value in fixed.items()
        if all(p.fixed_inputs.get(name, value) == value for p in parts)
    }


def _intersect_data_boxes(parts: Sequence[Representation]) -> Box | None:
    if not (boxes := [p.data_box for p in parts if p.data_box is not None]):
        return None
    lower = np.max([box.lower for box in boxes], axis=0)
    upper = np.min([box.upper for box in boxes], axis=0)
    if (lower > upper).any():
        raise InputError(
            f"These fits have no data in common: their boxes are {format_list(boxes)}. To "
            "extrapolate, combine Polynomial(p.coefficients, p.center) in place of each."
        )
    return Box(lower, upper)


def _require_same_corners(parts: Sequence[Representation]) -> None:
    """A multilinear's z is another result's x only if 0 and 1 stand for themselves."""
    if all(p.corners is None for p in parts):
        return
    plain = np.array([[0.0], [1.0]])
    first, *others = (plain if p.corners is None else p.corners for p in parts)
    if any((first != corners).any() for corners in others):
        raise InputError(
            "These polynomials differ in `at` or `baseline`, so 0 and 1 mean different inputs. Use "
            "the same for both, or take a multilinear's `to_polynomial()`, which is in 0 and 1."
        )


def require_same_order(first: tuple[str, ...], second: tuple[str, ...]) -> None:
    """Values are paired by position, so refuse the same names in another order."""
    left, right = (list(map(normalize_name, names)) for names in (first, second))
    is_output_default = has_default_names(first) and left[0].startswith("y")
    if left != right and set(left) == set(right) and not is_output_default:
        raise InputError(
            f"These would pair {format_list(first)} with {format_list(second)}. Put the outputs in "
            "the same order with `output`, or change the names with `rename`."
        )


def _require_same_domain(frame: Representation, p: Representation) -> None:
    if frame.tree is None:
        if not np.array_equal(frame.centers, p.centers):
            raise InputError(
                "These polynomials have different centres. Move one with `recenter`, or use "
                "variables(n, center=...)."
            )
    elif p.tree is None:
        frame.reject_stages("Arithmetic with a Polynomial", allowed=["union", "blend"])
    elif (frame.box, frame.union, frame.stages) != (p.box, p.union, p.stages) or not all(
        map(np.array_equal, _list_piece_arrays(frame), _list_piece_arrays(p), strict=True)
    ):
        raise InputError(
            "These polynomials have different boxes or pieces. Combine the models, and "
            "approximate that."
        )


def _list_piece_arrays(p: Representation) -> list[np.ndarray]:
    arrays = [*(p.tree or ()), p.centers]
    arrays += [] if p.rotation is None else [p.rotation.origin, p.rotation.matrix]
    return arrays + ([p.overlap] if p.blend and p.overlap is not None else [])

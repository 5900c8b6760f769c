"""A representation as the fields of a saved file, and the checks on fields from outside.

Format 2 adds optional fields to format 1, and each default is what format 1 meant.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields as list_fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats, Indices, as_floats, as_names, require_finite
from polycast.base.errors import InputError
from polycast.base.rounding import compute_midpoint
from polycast.polynomial import terms
from polycast.polynomial.box import Box, BoxUnion
from polycast.polynomial.proof import FixedPointFormat, LoopClaim, Proof
from polycast.polynomial.representation import Kink, Representation, Rotation
from polycast.polynomial.sparse_terms import SparseTermSet, sort_factors
from polycast.polynomial.term_set import DenseTermSet, TermSet
from polycast.polynomial.tree import Tree

type Fields = Mapping[str, Any]  # arrays, and what JSON holds


def pack_terms(p: Representation) -> dict[str, Any]:
    """Return the fields that every kind has, apart from the coefficients."""
    names = {"input_names": p.input_names, "output_names": p.output_names}
    return names | ({"factors": p.terms.factors} if isinstance(p.terms, SparseTermSet) else {})


def unpack_terms(
    fields: Fields, variables: Sequence[int], n_terms: int, multilinear: bool = False
) -> TermSet:
    """Return the sparse set of the field `factors` or, without it, the dense set of this size."""
    if fields.get("factors") is None:
        order = terms.find_order(n_terms, len(variables), multilinear)
        return DenseTermSet(tuple(variables), order, multilinear)
    factors = _as_integers(fields["factors"], "factors")
    repeats = (factors[:, 1:] == factors[:, :-1]) & (factors[:, 1:] >= 0)
    if np.isin(factors, [-1, *variables]).all() and not (multilinear and repeats.any()):
        term_set, _ = SparseTermSet.from_factors(sort_factors(factors), variables, multilinear)
        if len(factors) == n_terms and np.array_equal(term_set.factors, factors):
            return term_set
    raise InputError(f"factors must list {n_terms} terms in order, each with its parent.")


def pack_polynomial(p: Representation) -> dict[str, Any]:
    fields = pack_terms(p) | {"coefficients": p.coefficients[0], "center": p.centers[0]}
    fields |= {"order": p.order, "kinks": p.kinks, "held": dict(p.fixed_inputs), "noise": p.noise}
    if p.data_box is not None:
        fields |= {"lower": p.data_box.lower, "upper": p.data_box.upper}
    return fields


def unpack_polynomial(fields: Fields) -> Representation:
    """Check and copy the fields of a `polynomial`; only `coefficients` and `center` are needed."""
    center = as_floats(fields["center"], "center").flatten()
    array = as_floats(fields["coefficients"], "coefficients").copy()
    coefficients = array[:, None] if array.ndim == 1 else array
    if coefficients.ndim != 2 or array.size == 0:
        raise InputError(f"coefficients must be (terms, outputs), not {array.shape}.")
    require_finite(center, "center")
    require_finite(coefficients, "coefficients")
    term_set = unpack_terms(fields, range(len(center)), len(coefficients))
    if len(center) and fields.get("order", term_set.order) != term_set.order:
        raise InputError(f"order is {fields['order']}, but the terms have order {term_set.order}.")
    kinks = tuple(
        Kink(str(name), tuple(map(int, units))) for name, units in fields.get("kinks", ())
    )
    return Representation(
        term_set,
        coefficients[None],
        center[None],
        as_names(fields.get("input_names"), len(center), "x"),
        as_names(fields.get("output_names"), coefficients.shape[1], "y"),
        fixed_inputs=_unpack_fixed_inputs(fields),
        kinks=kinks,
        noise=_unpack_errors(fields, "noise", coefficients.shape[1:]),
        data_box=_unpack_box(fields, len(center)) if "lower" in fields else None,
    )


def pack_piecewise(p: Representation) -> dict[str, Any]:
    assert p.box is not None and p.tree is not None
    fields = pack_terms(p) | {"lower": p.box.lower, "upper": p.box.upper, **p.tree._asdict()}
    fields |= {"variables": np.array(p.terms.variables, np.int64), "held": dict(p.fixed_inputs)}
    names = "coefficients centers error_bounds observed_error cells overlap blend clip noise"
    fields |= {name: getattr(p, name) for name in names.split()}
    if p.union is not None:
        fields |= {"union_lowers": p.union.lowers, "union_uppers": p.union.uppers}
    if p.rotation is not None:
        fields |= {"rotation_origin": p.rotation.origin, "rotation_matrix": p.rotation.matrix}
    return fields | {"proof": _pack_record(p.proof), "is_sampled": p.is_sampled}


def unpack_piecewise(fields: Fields) -> Representation:
    """Check and copy the fields of a `piecewise`."""
    box = Box(fields["lower"], fields["upper"])
    m, variables = len(box), fields.get("variables")
    variables = np.arange(m) if variables is None else _as_integers(variables, "variables")
    if not np.array_equal(variables, np.intersect1d(variables, range(m))):
        raise InputError(f"variables must be ascending input indices; got {variables}.")
    axes, children = (_as_integers(fields[name], name) for name in ("axes", "children"))
    tree = Tree(axes, as_floats(fields["thresholds"], "thresholds").copy(), children)
    coefficients = as_floats(fields["coefficients"], "coefficients").copy()
    if coefficients.ndim != 3 or len(coefficients) != len(axes) + 1 or not coefficients.size:
        raise InputError(
            f"coefficients must be (pieces, terms, outputs) with {len(axes) + 1} pieces, not "
            f"{coefficients.shape}."
        )
    require_finite(coefficients, "coefficients")
    n_pieces, n_terms, n_outputs = coefficients.shape
    terms.check_value_count(n_pieces * m, "The table of centres")
    tree.validate(m)
    cells = _unpack_array(fields, "cells", (2, n_pieces, m))
    lowers, uppers = tree.get_piece_bounds(box) if cells is None else cells
    centers = _unpack_array(fields, "centers", (n_pieces, m))
    p = Representation(
        unpack_terms(fields, variables.tolist(), n_terms),
        coefficients,
        compute_midpoint(lowers, uppers) if centers is None else centers,
        as_names(fields.get("input_names"), m, "x"),
        as_names(fields.get("output_names"), n_outputs, "y"),
        box,
        tree,
        _unpack_errors(fields, "error_bounds", (n_pieces, n_outputs)),
        _unpack_errors(fields, "observed_error", (n_outputs,)),
        fixed_inputs=_unpack_fixed_inputs(fields),
        union=_unpack_union(fields, box),
        rotation=_unpack_rotation(fields, m),
        cells=cells,
        noise=_unpack_errors(fields, "noise", (n_outputs,)),
        overlap=_unpack_errors(fields, "overlap", (m,)),
        blend=bool(fields.get("blend")),
        is_sampled=bool(fields.get("is_sampled")),
        clip=_unpack_array(fields, "clip", (2, n_outputs), finite=False),
        proof=_unpack_proof(fields.get("proof"), m, n_outputs),
    )
    if p.blend and (p.overlap is None or not p.overlap[axes].all()):
        raise InputError("blend needs an overlap above 0 along each axis that is split.")
    if p.rotation is not None and cells is None:
        raise InputError("A rotation needs cells.")
    if not (lowers <= uppers).all() or not (p.clip is None or (p.clip[0] <= p.clip[1]).all()):
        raise InputError("cells and clip must have lower <= upper.")
    return p


def _unpack_union(fields: Fields, box: Box) -> BoxUnion | None:
    if "union_lowers" not in fields:
        return None
    shape = len(fields["union_lowers"]), len(box)
    union = BoxUnion(*(_as_shaped(fields[k], k, shape) for k in ("union_lowers", "union_uppers")))
    if union.hull != box or (union.lowers > union.uppers).any():
        raise InputError("union_lowers and union_uppers must be boxes that span lower and upper.")
    return union


def _unpack_rotation(fields: Fields, m: int) -> Rotation | None:
    if "rotation_matrix" not in fields:
        return None
    origin = _as_shaped(fields["rotation_origin"], "rotation_origin", (m,))
    return Rotation(origin, _as_shaped(fields["rotation_matrix"], "rotation_matrix", (m, m)))


def _pack_record(value: object) -> object:
    """Return a `Proof`, or a part of one, in JSON's types."""
    if isinstance(value, Proof | LoopClaim | FixedPointFormat):
        return {f.name: _pack_record(getattr(value, f.name)) for f in list_fields(value)}
    if isinstance(value, Box):
        return {"lower": value.lower.tolist(), "upper": value.upper.tolist()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _unpack_proof(fields: Fields | None, n_inputs: int, n_outputs: int) -> Proof | None:
    if fields is None:
        return None
    return Proof(
        str(fields["model_digest"]),
        tuple(map(str, fields["assumptions"])),
        None if fields["precision"] is None else str(fields["precision"]),
        _unpack_fixed_point(fields["fixed_point"], n_inputs, n_outputs),
        tuple((int(i), int(j), int(sign)) for i, j, sign in fields["monotone"]),
        None if fields["loop"] is None else _unpack_loop_claim(fields["loop"], n_outputs),
        str(fields["model_name"]),
        None if fields["model_epsilon"] is None else float(fields["model_epsilon"]),
    )


def _unpack_fixed_point(
    fields: Fields | None, n_inputs: int, n_outputs: int
) -> FixedPointFormat | None:
    if fields is None:
        return None
    return FixedPointFormat(
        _as_shaped(fields["input_scale"], "input_scale", (n_inputs,)),
        _as_shaped(fields["output_scale"], "output_scale", (n_outputs,)),
        int(fields["product_bits"]),
        int(fields["coefficient_bits"]),
        bool(fields["interpolate"]),
    )


def _unpack_loop_claim(fields: Fields, n_outputs: int) -> LoopClaim:
    return LoopClaim(
        str(fields["plant_digest"]),
        None if fields["period"] is None else float(fields["period"]),
        _unpack_box(fields["initial_box"]),
        float(fields["time"]),
        tuple(map(str, fields["requirements"])),
        _as_shaped(fields["control_error"], "control_error", (n_outputs,)),
        bool(fields["continuous"]),
        None if fields["disturbance"] is None else _unpack_box(fields["disturbance"]),
        tuple(map(str, fields["assumptions"])),
    )


def _unpack_fixed_inputs(fields: Fields) -> dict[str, float]:
    values = {str(name): float(value) for name, value in fields.get("held", {}).items()}
    require_finite(np.array(list(values.values())), "held")
    return values


def _unpack_box(fields: Fields, n_inputs: int | None = None) -> Box:
    box = Box(fields["lower"], fields["upper"])
    if n_inputs not in (None, len(box)):
        raise InputError(f"lower and upper have {len(box)} values; expected {n_inputs}.")
    return box


def _unpack_errors(fields: Fields, name: str, shape: tuple[int, ...]) -> Floats | None:
    errors = _unpack_array(fields, name, shape, finite=False)
    if errors is not None and not (errors >= 0).all():
        raise InputError(f"{name} must be 0 or more; got {errors.min()}.")
    return errors


def _unpack_array(
    fields: Fields, name: str, shape: tuple[int, ...], finite: bool = True
) -> Floats | None:
    return None if fields.get(name) is None else _as_shaped(fields[name], name, shape, finite)


def _as_shaped(values: ArrayLike, name: str, shape: tuple[int, ...], finite: bool = True) -> Floats:
    array = as_floats(values, name).copy()
    if array.shape != shape:
        raise InputError(f"{name} must have shape {shape}; got {array.shape}.")
    if finite:
        require_finite(array, name)
    return array


def _as_integers(values: ArrayLike, name: str) -> Indices:
    array = as_floats(values, name)
    if array.size and (np.asarray(values).dtype.kind not in "iu" or np.abs(array).max() > 2**53):
        raise InputError(f"{name} must hold whole numbers.")
    return array.astype(np.int64, order="C")

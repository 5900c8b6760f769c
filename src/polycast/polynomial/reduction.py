"""Making a polynomial smaller while keeping its error bound true."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.polynomial import magnitudes
from polycast.polynomial.box import Box, BoxUnion, get_hull
from polycast.polynomial.calculus import count_shift_roundings, shift_center
from polycast.polynomial.proof import Proof
from polycast.polynomial.representation import Representation
from polycast.polynomial.text import escape_name
from polycast.polynomial.tree import Tree


def select_outputs(p: Representation, outputs: Sequence[int]) -> Representation:
    def select(values: Floats | None) -> Floats | None:
        return None if values is None else values.take(outputs, axis=-1)

    proof = p.proof
    if proof is not None:
        monotone = tuple((i, outputs.index(j), s) for i, j, s in proof.monotone if j in outputs)
        proof = replace(proof, monotone=monotone)
        if (scales := proof.fixed_point) is not None:
            scales = replace(scales, output_scale=scales.output_scale.take(outputs))
            proof = replace(proof, fixed_point=scales)
    return replace(
        p,
        coefficients=p.coefficients.take(outputs, axis=2),
        output_names=tuple(p.output_names[j] for j in outputs),
        error_bounds=select(p.error_bounds),
        observed_error=select(p.observed_error),
        clip=select(p.clip),
        noise=select(p.noise),
        proof=proof,
    )


def truncate(p: Representation, order: int) -> Representation:
    if order >= p.order:
        return p
    terms = p.terms.with_order(order)
    lower = p.with_coefficients(
        p.coefficients[:, : terms.count_terms()], terms=terms, noise=p.noise
    )
    if p.error_bounds is None:
        return lower
    sizes = magnitudes.bound_terms(p.terms, p.coefficients, _bound_radii(p))
    change = magnitudes.bound_sum(sizes[:, terms.count_terms() :])
    return _add_error_bound(lower, p.error_bounds, change, p.proof)


def drop_small(
    p: Representation, tolerance: Floats, box: Box | None
) -> tuple[Representation, Floats]:
    """Return `p` without the smallest terms of each piece and output, and their proved size."""
    radii = (
        _bound_radii(p) if box is None else magnitudes.bound_radii(p.centers, box.lower, box.upper)
    )
    sizes = magnitudes.bound_terms(p.terms, p.coefficients, radii)
    ascending = np.argsort(sizes, axis=1)
    with np.errstate(over="ignore"):
        sums = np.take_along_axis(sizes, ascending, 1).cumsum(axis=1)
        sums = magnitudes.upward(sums, sizes.shape[1])
    small = np.empty(sizes.shape, bool)
    np.put_along_axis(small, ascending, sums <= tolerance, 1)
    dropped = np.where(sums <= tolerance, sums, 0.0).max(axis=1)
    smaller = p.with_coefficients(np.where(small, 0.0, p.coefficients), noise=p.noise)
    last = np.flatnonzero(smaller.find_nonzero_terms())[-1]
    smaller = truncate(smaller, p.terms.get_degree(last))
    return _add_error_bound(smaller, p.error_bounds, dropped, p.proof), dropped.max(axis=0)


def _bound_radii(p: Representation) -> Floats:
    return magnitudes.bound_radii(p.centers, *p.get_piece_bounds())


def _add_error_bound(
    p: Representation, old_bounds: Floats | None, change: Floats, proof: Proof | None
) -> Representation:
    """Give `p` the bounds of a polynomial at most `change` away. They cover evaluating `p` too."""
    if old_bounds is None:
        return p
    rounding = magnitudes.bound_evaluation_error(p.terms, p.coefficients, _bound_radii(p))
    bounds = magnitudes.upward(old_bounds + change + rounding, 2)
    if not np.isfinite(bounds).all():
        return p
    proof = None if proof is None else replace(proof, monotone=())
    return replace(p, error_bounds=bounds, proof=proof)


def fix_inputs(p: Representation, values: dict[int, float]) -> Representation:
    """Return the polynomial of the other inputs: shift the centre to `values`, and drop terms."""
    p.reject_stages("Fixing an input", allowed=["union", "clip"])
    free = [i for i in range(p.n_inputs) if i not in values]
    if not free:
        raise InputError("That fixes every input. Call the polynomial at the point instead.")
    p, fixed, at = p.add_divisors(), list(values), np.array(list(values.values()))
    box, union = _restrict_region(p, values, free)
    tree, pieces = (None, [0]) if p.tree is None else _restrict_tree(p.tree, values, free)
    shifts = np.zeros((len(pieces), p.n_inputs))
    shifts[:, fixed] = at - p.centers[pieces][:, fixed]
    with np.errstate(all="ignore"):
        shifted = shift_center(p.terms, p.coefficients[pieces], shifts)
    terms = p.terms.select_variables([i for i in p.terms.variables if i not in values])
    section = p.with_coefficients(
        shifted[:, terms.find_indices_in(p.terms)],
        terms=terms.renumber_variables(free),
        centers=p.centers[pieces][:, free],
        input_names=tuple(p.input_names[i] for i in free),
        box=box,
        union=union,
        noise=p.noise,
        tree=tree,
        cells=None if p.cells is None else p.cells[:, pieces][..., free],
        overlap=None if p.overlap is None else p.overlap[free],
        corners=None if p.corners is None else p.corners[:, free],
        data_box=None if p.data_box is None else _select_sides(p.data_box, free),
        fixed_inputs={**p.fixed_inputs, **{p.input_names[i]: v for i, v in values.items()}},
    )
    if p.error_bounds is None:
        return section
    # Each product in the shift is a factor of some term at the values. Those lie in the piece,
    # unless no point of the section does.
    radii, steps = _bound_radii(p)[pieces], count_shift_roundings(p.terms)
    change = magnitudes.bound_rounding_error(p.terms, p.coefficients[pieces], radii, steps)
    proof = p.proof
    if proof is not None and (scales := proof.fixed_point) is not None:
        proof = replace(proof, fixed_point=replace(scales, input_scale=scales.input_scale[free]))
    return _add_error_bound(section, p.error_bounds[pieces], change, proof)


def _select_sides(box: Box, inputs: list[int]) -> Box:
    return Box(box.lower[inputs], box.upper[inputs])


def _restrict_region(
    p: Representation, values: dict[int, float], free: list[int]
) -> tuple[Box | None, BoxUnion | None]:
    """Return the `box` and `union` of the section at `values`, which must meet the region."""
    if p.box is None:
        return None, None
    for i, value in values.items():
        if not p.box.lower[i] <= value <= p.box.upper[i]:
            raise InputError(
                f"{escape_name(p.input_names[i])} = {value} is outside the box. Give a value "
                f"in [{p.box.lower[i]}, {p.box.upper[i]}]."
            )
    if p.union is None:
        return _select_sides(p.box, free), None
    fixed, at = list(values), list(values.values())
    meets = ((p.union.lowers[:, fixed] <= at) & (p.union.uppers[:, fixed] >= at)).all(axis=1)
    if not meets.any():
        raise InputError(f"No box of the region holds the values {at}. Give values inside one.")
    union = BoxUnion(p.union.lowers[meets][:, free], p.union.uppers[meets][:, free])
    return get_hull(union), union


def _restrict_tree(tree: Tree, values: dict[int, float], free: list[int]) -> tuple[Tree, list[int]]:
    """Return the tree without its splits of the fixed inputs, and the pieces that it reaches."""
    splits: list[int] = []
    pieces: list[int] = []

    def renumber(node: int) -> int:
        while node >= 0 and tree.axes[node] in values:
            node = tree.children[node, int(values[tree.axes[node]] >= tree.thresholds[node])]
        if node < 0:
            pieces.append(-1 - node)
            return -len(pieces)
        splits.append(node)
        return len(splits) - 1

    renumber(0 if len(tree.axes) else -1)
    children = [renumber(c) for split in splits for c in tree.children[split]]  # `splits` grows
    axes = np.searchsorted(free, tree.axes[splits])
    return Tree(axes, tree.thresholds[splits], np.array(children, np.int64).reshape(-1, 2)), pieces

"""Equalities and inequalities on a state, and the metric that defines the nearest state."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.polynomial import Polynomial
from polycast.base.arrays import Floats, as_floats, as_points, require_finite
from polycast.base.errors import InputError, TooLargeError
from polycast.base.names import match_names
from polycast.dynamics.factored import (
    MAX_DEGREE,
    NotPolynomialError,
    Sum,
    build_offset_factor,
    expand_relation,
)
from polycast.graph.nodes import Graph
from polycast.importers import ModelSource, load_model_at
from polycast.tracing.expressions import (
    build_graph,
    index_variables,
    parse_expression,
    parse_relations,
)
from polycast.tracing.parser import quote_text
from polycast.tracing.tensor import create_input_tensors, finish_graph

MAX_TERMS = 1_000_000

type ConstraintSources = str | ModelSource | Iterable[str | ModelSource | Constraint] | None


class Constraint(NamedTuple):
    """c(x) = 0 or c(x) >= 0, where c is the polynomial `terms`, or else the output of `graph`.

    If `is_conserved`, c(x) must equal its value in the initial state.
    """

    terms: Sum
    is_equality: bool
    label: str
    graph: Graph | None = None
    is_conserved: bool = False


def read_constraints(
    equalities: ConstraintSources,
    inequalities: ConstraintSources,
    conserve: ConstraintSources,
    namings: Sequence[Sequence[str]],
    *,
    controls: Sequence[str] = (),
    state: Floats | None = None,
) -> list[Constraint]:
    """Users' texts, polynomials and models as constraints, the equalities first.

    Each of `namings` names every state. A text states its own relation, whichever list it is in.
    The `controls` that it may name are numbered after the states. Functions are traced at `state`.
    """
    names, input_count = namings[0], len(namings[0]) + len(controls)
    state_variables = index_variables(*namings)
    variables = state_variables | {name: i for i, name in enumerate(controls, len(names))}
    constraints = []
    groups = {"equalities": equalities, "inequalities": inequalities, "conserve": conserve}
    for parameter, sources in groups.items():
        is_equality, is_conserved = parameter != "inequalities", parameter == "conserve"
        for index, item in enumerate(_as_constraint_list(sources)):
            label = quote_text(item) if isinstance(item, str) else f"{parameter}[{index}]"
            if isinstance(item, Constraint):
                constraints.append(item)
            elif isinstance(item, str) and is_conserved:
                graph = build_graph([parse_expression(item, state_variables)], len(names))
                constraints.append(Constraint({}, True, label, graph, True))
            elif isinstance(item, str):
                constraints += _iterate_text_constraints(item, variables, len(names), input_count)
            elif isinstance(item, Polynomial) and not is_conserved:
                indices = _match_inputs(item.input_names, names, variables, label)
                polynomials = _iterate_polynomial_terms(item, indices, label)
                constraints += [Constraint(terms, is_equality, label) for terms in polynomials]
            else:
                model = load_model_at(item, np.ones(len(names)) if state is None else state)
                (x,) = create_input_tensors([(len(names),)])
                outputs = model(x[_match_inputs(model.input_names, names, state_variables, label)])
                graphs = [finish_graph(x.builder, [output]) for output in outputs]
                constraints += [Constraint({}, is_equality, label, g, is_conserved) for g in graphs]
    return sorted(constraints, key=lambda constraint: not constraint.is_equality)


def _as_constraint_list(sources: ConstraintSources) -> Sequence[Any]:
    if sources is None:
        return []
    is_single = callable(sources) or isinstance(sources, str | os.PathLike)
    return list(sources) if isinstance(sources, Iterable) and not is_single else [sources]


def _iterate_text_constraints(
    text: str, variables: Mapping[str, int], state_count: int, input_count: int
) -> Iterator[Constraint]:
    for relation in parse_relations(text, variables):
        try:
            terms, graph = expand_relation(relation), None
        except NotPolynomialError:
            has_controls = any(
                o.name == "variable" and o.value >= state_count for o in relation.margin
            )
            count = input_count if has_controls else state_count
            terms, graph = {}, build_graph([relation.margin], count)
        yield Constraint(terms, relation.operator == "=", quote_text(text), graph)


def _match_inputs(
    input_names: Sequence[str], names: Sequence[str], variables: Mapping[str, int], label: str
) -> list[int]:
    """The variable for each input of a constraint."""
    if all(name in variables for name in input_names):
        return [variables[name] for name in input_names]
    return match_names(names, input_names, f"The states for {label}", allow_extra=True)


def _iterate_polynomial_terms(p: Polynomial, indices: list[int], label: str) -> Iterator[Sum]:
    """The non-zero terms of each output of `p`, whose input i is variable `indices[i]`."""
    term_count = np.count_nonzero(p.coefficients)
    if p.order > MAX_DEGREE or term_count > MAX_TERMS:
        raise TooLargeError(
            f"{label} has degree {p.order} and {term_count:,} terms; the limits are {MAX_DEGREE} "
            f"and {MAX_TERMS:,}. Truncate it."
        )
    factors = list(map(build_offset_factor, indices, p.center.tolist(), strict=True))
    for column in p.representation.coefficients[0].T:
        rows = np.flatnonzero(column)
        monomials = p.representation.terms.list_factors(rows).tolist()
        keys = [tuple(factors[i] for i in monomial if i >= 0) for monomial in monomials]
        yield dict(zip(keys, column[rows].tolist(), strict=True))


def read_weights(weights: ArrayLike | None, names: Sequence[str]) -> Floats:
    """W in the distance (x - y)ᵀ W (x - y): its diagonal (n,), or the whole matrix (n, n)."""
    n = len(names)
    if weights is None:
        return np.ones(n)
    labelled: Any = weights
    if hasattr(weights, "columns"):  # a labelled matrix is matched by name on both axes
        rows = as_points(labelled.T, names, "weights")[0].T
        labelled = type(labelled)(rows, columns=labelled.columns)
    if hasattr(weights, "axes") or isinstance(weights, Mapping):
        rows, is_single = as_points(labelled, names, "weights")
        weights = rows[0] if is_single else rows
    array = as_floats(weights, "weights")
    require_finite(array, "weights")
    if array.shape == (n,) and (array > 0).all():
        return array
    if array.shape == (n, n):
        symmetric = array / 2 + array.T / 2
        try:
            np.linalg.cholesky(symmetric)
            return symmetric
        except np.linalg.LinAlgError:
            pass
    raise InputError(
        f"weights must be {n} positive numbers, one per state, or a positive definite matrix of "
        f"shape ({n}, {n}); got shape {array.shape} with least entry {array.min(initial=np.inf):g}."
    )

"""What a loop must do, and the margins that say by how much it does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from polycast.base.arrays import Floats, as_floats
from polycast.base.errors import InputError
from polycast.dynamics.systems import match_state_inputs
from polycast.enclosure.loops import Margin
from polycast.graph.model import Model
from polycast.importers import ModelSource, load_model_at
from polycast.polynomial.box import Box, as_box
from polycast.report.loop_data import RequirementSummary
from polycast.tracing.expressions import (
    Relation,
    evaluate_expression,
    get_affine_form,
    index_variables,
    parse_relations,
)
from polycast.tracing.parser import quote_text
from polycast.tracing.tensor import create_input_tensors, finish_graph

type Condition = Box | str | Sequence[str] | ModelSource


@dataclass(frozen=True, eq=False)
class Always:
    """Requires that a condition holds at every instant.

    Parameters
    ----------
    condition
        A box of states; inequalities as text, such as "-1 <= angle <= 1", or a list of them;
        or a model of the state whose outputs must all be >= 0.
    during
        The (start, stop) of the time span, both included. By default it is the whole horizon.

    Examples
    --------
    >>> import polycast as pc
    >>> requirement = pc.dynamics.Always("abs(x0) <= 0.1", during=(2, 5))
    """

    condition: Condition
    during: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class AtEnd:
    """Requires that a condition holds at the last instant.

    Parameters
    ----------
    condition
        The goal, in any form that `Always` takes.

    Examples
    --------
    >>> import polycast as pc
    >>> requirement = pc.dynamics.AtEnd(pc.Box([-0.1, -0.1], [0.1, 0.1]))
    """

    condition: Condition


@dataclass(frozen=True, eq=False)
class Avoid:
    """Requires that a condition holds at no instant.

    Parameters
    ----------
    condition
        The obstacle, in any form that `Always` takes: the states that meet all its inequalities.
    during
        The (start, stop) of the time span, both included. By default it is the whole horizon.

    Examples
    --------
    >>> import polycast as pc
    >>> requirement = pc.dynamics.Avoid("(x0 - 1)^2 + x1^2 <= 0.25")
    """

    condition: Condition
    during: tuple[float, float] | None = None


type Requirement = Always | AtEnd | Avoid


class LoadedRequirement(NamedTuple):
    """A requirement as the engine takes it and as reports show it, and the user's model if any."""

    margin: Margin
    summary: RequirementSummary
    model: Model | None
    state_indices: list[int]  # the state for each input of `model`


def load_requirements(
    requirements: Requirement | Sequence[Requirement],
    names: Sequence[str],
    state: Floats,
    time: float,
) -> list[LoadedRequirement]:
    """Build the margin of each requirement. `state` is a sample, at which functions are traced."""
    items: list[Any] = (
        list(requirements) if isinstance(requirements, list | tuple) else [requirements]
    )
    if not items or not all(isinstance(item, Always | AtEnd | Avoid) for item in items):
        raise InputError(
            "requirements must be a list of one or more of Always(...), AtEnd(...) and "
            f"Avoid(...); got {requirements!r:.80}."
        )
    return [_load_requirement(item, names, state, time) for item in items]


def _load_requirement(
    requirement: Requirement, names: Sequence[str], state: Floats, time: float
) -> LoadedRequirement:
    condition, model, indices = requirement.condition, None, []
    margins: Any  # a symbolic tensor
    bounds: list[Floats] | None
    (x,) = create_input_tensors([(len(names),)])
    if isinstance(condition, Box):
        box = as_box(condition, names)
        margins, bounds = np.concatenate([x - box.lower, box.upper - x]), [box.lower, box.upper]
        rows = zip(box.lower.tolist(), names, box.upper.tolist(), strict=True)
        text = " and ".join(f"{lower!r} <= {name} <= {upper!r}" for lower, name, upper in rows)
    elif texts := _as_texts(condition):
        relations = _parse_inequalities(texts, names)
        margins = x.lift([evaluate_expression(relation.margin, x) for relation in relations])
        text, bounds = " and ".join(texts), _extract_bounds(relations, len(names))
    else:
        model = load_model_at(cast("ModelSource", condition), state)
        indices = match_state_inputs(model, names, "the condition")
        margins, bounds = model(x[indices]), None
        text = f"{model.name}(state) >= 0 (model {model.digest[:16]})"
    if isinstance(requirement, Avoid):
        margins = np.max(-margins, keepdims=True)
    start, stop = _read_time_span(requirement, time)
    kind = type(requirement).__name__
    summary = RequirementSummary(
        kind, text, start, stop, None if bounds is None else np.array(bounds)
    )
    margin = Margin(finish_graph(x.builder, [margins]), start, stop)
    return LoadedRequirement(margin, summary, model, indices)


def _as_texts(condition: Condition) -> list[str]:
    """The inequalities, or [] if `condition` is a model. A str is never a path here."""
    if isinstance(condition, str):
        return [condition]
    if not isinstance(condition, list | tuple):
        return []
    if not condition or not all(isinstance(item, str) for item in condition):
        raise InputError(
            f"A list as a condition must hold texts such as 'x0 <= 1'; got {condition!r:.60}. "
            "For bounds on every state, use pc.Box(lower, upper)."
        )
    return list(condition)


def _parse_inequalities(texts: list[str], names: Sequence[str]) -> list[Relation]:
    variables = index_variables(names)
    relations = [relation for text in texts for relation in parse_relations(text, variables)]
    for relation in relations:
        if relation.operator == "=":
            raise InputError(
                f"The condition {quote_text(relation.text)} is an equality, which bounds cannot "
                "prove. Give a tolerance, as in 'abs(x0 - 1) <= 1e-3'."
            )
    return relations


def _extract_bounds(relations: list[Relation], state_count: int) -> list[Floats] | None:
    """The box that the relations describe, for plots; None if they describe another set."""
    lower, upper = np.full(state_count, -np.inf), np.full(state_count, np.inf)
    for relation in relations:
        margins = [relation.margin]
        if relation.right[-1].name == "abs":  # c >= |e| is c - e >= 0 and c + e >= 0
            *operands, _, subtract = relation.margin
            margins = [(*operands, subtract), (*operands, subtract._replace(name="+"))]
        for margin in margins:
            weights, bias = get_affine_form(margin, state_count) or ([], 0)
            indices = [i for i, weight in enumerate(weights) if weight]
            if len(indices) != 1 or abs(bias / weights[indices[0]]) > 1e300:
                return None
            i, bound = indices[0], float(-bias / weights[indices[0]])
            if weights[i] > 0:
                lower[i] = max(lower[i], bound)
            else:
                upper[i] = min(upper[i], bound)
    return [lower, upper]


def _read_time_span(requirement: Requirement, time: float) -> tuple[float, float]:
    if isinstance(requirement, AtEnd):
        return time, time
    if requirement.during is None:
        return 0.0, time
    span = as_floats(requirement.during, "during")
    if span.shape == (2,):
        start, stop = float(span[0]), time if span[1] == math.inf else float(span[1])
        if 0 <= start <= stop <= time:
            return start, stop
    raise InputError(
        f"during must be (start, stop) with 0 <= start <= stop <= time = {time:g}; "
        f"got {requirement.during!r:.60}."
    )

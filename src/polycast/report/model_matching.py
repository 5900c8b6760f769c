"""A model as a function of a result's inputs, with that result's outputs."""

from collections.abc import Callable, Sequence

import numpy as np

from polycast.base.arrays import Floats, as_names
from polycast.base.errors import InputError
from polycast.base.names import find_name, match_names
from polycast.importers import ModelSource, load_model, load_model_at
from polycast.interactions.games import Request, build_game
from polycast.polynomial.representation import Representation

type Function = Callable[[Floats], Floats]

_REMEDY = (
    "Give the model that it was made from, loaded with the same options, and hold any other inputs "
    "with load_model(model, fixed=...) (--fix)."
)


def match_model(source: ModelSource, p: Representation) -> Function:
    """Return `source` as a map from (n, inputs) to (n, outputs), in the order of `p`."""
    if p.corners is not None:  # on corners, any black box is accepted
        return _match_corner_model(source, p, *p.corners)
    model = load_model_at(source, np.zeros(p.n_inputs + len(p.fixed_inputs)))
    if model.n_inputs > p.n_inputs and p.fixed_inputs:
        indices = {find_name(name, model.input_names): v for name, v in p.fixed_inputs.items()}
        model = load_model(model, fixed={i: v for i, v in indices.items() if i is not None})
    return _reorder_ports(model, model.input_names, model.output_names, p)


def _match_corner_model(
    source: ModelSource, p: Representation, baseline: Floats, at: Floats
) -> Function:
    if getattr(getattr(source, "form_", None), "input_names", None) == p.input_names:
        source = source.to_model()  # type: ignore[union-attr]  # a machine, on its encoded features
    try:
        game = build_game(source, Request(at, baseline, n_inputs=p.n_inputs))
    except InputError as error:
        raise InputError(
            f"The model does not take the polynomial's {p.n_inputs} features. {_REMEDY}"
        ) from error
    function = _reorder_ports(game.function, game.mixtures.feature_names, game.output_names, p)
    return lambda z: function(np.where(z == 1, at, baseline))


def _reorder_ports(
    function: Function, input_names: Sequence[str], output_names: Sequence[str], p: Representation
) -> Function:
    # Default names go by position: a fit has them, however the model's ports were reordered.
    if p.input_names == as_names(None, len(input_names), "x"):
        input_names = p.input_names
    if p.output_names == as_names(None, len(output_names), "y"):
        output_names = p.output_names
    try:
        inputs = match_names(p.input_names, input_names, "The polynomial's inputs")
        outputs = match_names(output_names, p.output_names, "The model's outputs", allow_extra=True)
    except InputError as error:
        raise InputError(f"{error} {_REMEDY}") from error
    return lambda x: function(x.take(inputs, axis=1)).take(outputs, axis=1)

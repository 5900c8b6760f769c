"""Derivatives of a model, as models."""

from collections import Counter
from collections.abc import Sequence

from polycast.base.arrays import as_indices
from polycast.base.errors import InputError
from polycast.graph.model import Model, Port
from polycast.graph.nodes import Graph
from polycast.importers import ModelSource, load_model
from polycast.importers.source import inherit_source
from polycast.tracing.derivatives.transform import (
    build_jacobian_graph,
    build_laplacian_graph,
    differentiate_graph,
)

type InputSelection = str | int | Sequence[str | int]


def build_derivative(model: ModelSource, *inputs: str | int) -> Model:
    """Build a partial derivative of a model's outputs, as a model.

    The result can be evaluated, called inside a function that is being loaded, expanded, bounded,
    verified and approximated. At a kink it is the derivative from the right.

    Parameters
    ----------
    model : ModelSource
        Anything that `load_model` takes.
    *inputs : str or int
        The inputs to differentiate in, in turn, by name or index: ``"x", "x"`` gives ∂²/∂x².

    Returns
    -------
    Model
        It has the inputs of `model`, and outputs with names such as ``d2u/dx2``.

    Raises
    ------
    UnsupportedError
        If the model may jump in those inputs, or if a second derivative would cross a kink.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> u = pc.load_model(lambda v: v[0] * v[1] ** 3, example=np.zeros(2), names=["t", "x"])
    >>> pc.build_derivative(u, "x", "x")([2.0, 5.0])
    array([60.])
    """
    model = load_model(model)
    if not inputs:
        raise InputError("inputs is empty. Name an input, as in build_derivative(model, 0).")
    variables = [as_indices([item], model.input_names, "inputs")[0] for item in inputs]
    denominator = "".join(
        f"d{model.input_names[i]}{_format_power(count, model.input_names[i])}"
        for i, count in Counter(variables).items()
    )
    names = [f"d{_format_power(len(variables))}{y}/{denominator}" for y in model.output_names]
    return _wrap_graph(differentiate_graph(model.graph, variables), model, names, model.outputs)


def build_jacobian(model: ModelSource, wrt: InputSelection | None = None) -> Model:
    """Build the Jacobian of a model, as a model.

    At a kink it is the Jacobian of one of the smooth regions that meet there.

    Parameters
    ----------
    model : ModelSource
        Anything that `load_model` takes.
    wrt : str, int or a sequence of them, optional
        The inputs to differentiate in; by default all.

    Returns
    -------
    Model
        Its output ``j * len(wrt) + i`` is the derivative of output j in input ``wrt[i]``.

    Raises
    ------
    UnsupportedError
        If the model may jump in those inputs.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> f = pc.load_model(lambda x: x * x[0], example=np.zeros(2))
    >>> pc.build_jacobian(f)([2.0, 5.0]).reshape(2, 2)
    array([[4., 0.],
           [5., 2.]])
    """
    model = load_model(model)
    variables = _select_inputs(model, wrt)
    graph = build_jacobian_graph(model.graph, variables)
    names = [f"d{y}/d{model.input_names[i]}" for y in model.output_names for i in variables]
    return _wrap_graph(graph, model, names, [Port("jacobian", (model.n_outputs, len(variables)))])


def build_laplacian(model: ModelSource, wrt: InputSelection | None = None) -> Model:
    """Build the Laplacian of each of a model's outputs, as a model.

    It costs about as much as a forward Jacobian, since no Hessian is formed.

    Parameters
    ----------
    model : ModelSource
        Anything that `load_model` takes.
    wrt : str, int or a sequence of them, optional
        The inputs to sum over, such as the spatial ones; by default all.

    Returns
    -------
    Model
        For each output, the sum of its second derivatives in those inputs.

    Raises
    ------
    UnsupportedError
        If the model has a jump or a kink in those inputs.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> f = pc.load_model(lambda x: np.sum(x**3), example=np.zeros(2))
    >>> pc.build_laplacian(f)([1.0, 2.0])
    array([18.])
    """
    model = load_model(model)
    graph = build_laplacian_graph(model.graph, _select_inputs(model, wrt))
    return _wrap_graph(graph, model, [f"laplacian_{y}" for y in model.output_names], model.outputs)


def _select_inputs(model: Model, wrt: InputSelection | None) -> Sequence[int]:
    variables = range(model.n_inputs) if wrt is None else as_indices(wrt, model.input_names, "wrt")
    if not variables:
        raise InputError("wrt is empty. Select at least one input.")
    return variables


def _format_power(count: int, base: str = "") -> str:
    """Return the exponent in a name such as d2y/dx2, with a caret after a digit."""
    return "" if count == 1 else f"{'^' * base[-1:].isdecimal()}{count}"


def _wrap_graph(graph: Graph, model: Model, names: Sequence[str], ports: Sequence[Port]) -> Model:
    derivative = Model(graph, model.inputs, ports, model.input_names, names)
    derivative.name = f"a derivative of {model.name or 'a model'}"
    inherit_source(derivative, model)
    return derivative

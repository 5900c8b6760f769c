"""How any layer recognises the symbolic input that a traced function passes to it."""

from typing import Any

import numpy as np


class Symbolic:
    """The base of `polycast.tracing.tensor.Tensor`, for layers that may not import the graph."""

    def lift(self, value: Any) -> Any:
        """A constant, or nested lists of constants and tensors, as one tensor in this graph."""
        raise NotImplementedError

    def apply_graph(self, graph: Any, model: Any = None) -> Any:
        """The outputs of a finished graph, which may be that of `model`, on this tensor."""
        raise NotImplementedError


def find_symbolic(value: Any) -> Any:
    """Return the first tensor in `value`, searching lists and object arrays; else None."""
    if isinstance(value, Symbolic):
        return value
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            return None
        value = value.ravel()
    elif not isinstance(value, list | tuple):
        return None
    for item in value:
        if type(item) is not float and (tensor := find_symbolic(item)) is not None:
            return tensor
    return None


def stack_symbolic(value: Any) -> Any:
    """Return `value` as one tensor if it holds any, and otherwise unchanged."""
    tensor = find_symbolic(value)
    return value if tensor is None or tensor is value else tensor.lift(value)

"""Modules that differentiate their own network, as physics-informed networks do.

torch.export does not follow autograd inside a forward pass. make_fx records PyTorch's backward
operators as ordinary ones, and its result can be exported.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._decomp import get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from polycast.graph.nodes import Elementwise
from polycast.importers.torch.registry import register_rule
from polycast.tracing.derivatives.rules import SLOPE_RULES
from polycast.tracing.tensor import Operand, Tensor

_SATURATING = {"tanh_backward", "sigmoid_backward"}  # these have rules of their own


class AutogradDetector(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Notes calls of torch.autograd.grad, and operators inside a transform of torch.func."""

    has_fired = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_gradient = function in (torch.autograd.grad, torch.Tensor.backward)
        if is_gradient or torch._C._are_functorch_transforms_active():
            self.has_fired = True
        return function(*args, **kwargs or {})


def call_with_gradients(function: Callable[..., Any], inputs: Sequence[Any]) -> dict[str, Any]:
    """Call `function` on copies of `inputs` that require gradients, and detach its outputs."""
    with torch.enable_grad():
        outputs = function(*(x.detach().requires_grad_(x.is_floating_point()) for x in inputs))
    return {name: y.detach() for name, y in outputs.items()}


def record_autograd(function: Callable[..., Any], samples: Sequence[Any]) -> Any:
    """Return a module that computes `function` with no autograd."""
    aten = torch.ops.aten
    names = (name.partition("::")[2] for name in torch._C._dispatch_get_all_op_names())
    backward = {name.partition(".")[0] for name in names if "_backward" in name}
    operators = [getattr(aten, name) for name in backward - _SATURATING if hasattr(aten, name)]
    trace = make_fx(lambda *x: call_with_gradients(function, x), get_decompositions(operators))
    module = trace(*(sample.clone() for sample in samples))
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


@register_rule("tanh_backward")
def _multiply_by_tanh_slope(gradient: Operand, y: Operand) -> Operand:
    return gradient * _compute_slope(y, "tanh", lambda: 1 - y * y)


@register_rule("sigmoid_backward")
def _multiply_by_sigmoid_slope(gradient: Operand, y: Operand) -> Operand:
    return gradient * _compute_slope(y, "sigmoid", lambda: y * (1 - y))


def _compute_slope(y: Operand, name: str, formula: Callable[[], Operand]) -> Operand:
    """Use the argument of y = name(u) if it is at hand, since the formula in y loses digits."""
    if isinstance(y, Tensor):
        builder = y.builder
        for position, _, offsets in builder.group_by_node(y.indices.ravel()):
            node = builder.nodes[position]
            is_whole = np.size(offsets) == y.size
            if is_whole and isinstance(node, Elementwise) and node.function.name == name:
                indices = builder.get_node_indices(node.source)[offsets].reshape(y.shape)
                return SLOPE_RULES[name](y.with_indices(indices), y, None)
    return formula()

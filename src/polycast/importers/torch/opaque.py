"""Stand-ins for the recurrent operators, which torch.export takes in one step.

To learn the shapes that aten.gru gives, export runs it step by step on fake tensors, at several
milliseconds a step. A stand-in has the same schema and rule, and states its shapes at once.
"""

from typing import Any

import torch

NAMESPACE = "polycast"

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_OPAQUE_OPERATORS = {}


def _infer_output_shapes(x: Any, state: Any, *options: Any) -> tuple[Any, ...]:
    parts, bidirectional = state if isinstance(state, list | tuple) else [state], options[-2]
    outputs = x.new_empty(*x.shape[:2], parts[0].shape[-1] * (1 + bidirectional))
    return outputs, *map(torch.empty_like, parts)


for _name in ("rnn_tanh", "rnn_relu", "gru", "lstm"):
    _operator = getattr(torch.ops.aten, _name).input
    _library.define(str(_operator._schema).removeprefix("aten::"))
    _library.impl(f"{_name}.input", _operator, "CPU")
    _library.impl(f"{_name}.input", _infer_output_shapes, "Meta")
    _OPAQUE_OPERATORS[getattr(torch, _name)] = getattr(getattr(torch.ops, NAMESPACE), _name).input


class OpaqueSequences(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _OPAQUE_OPERATORS and args[0].ndim == 3:  # a packed sequence has two axes
            function = _OPAQUE_OPERATORS[function]
        return function(*args, **kwargs or {})

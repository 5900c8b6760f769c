"""Run a traced ONNX graph on numbers, as the source that proofs compare the graph with.

The operators' rules are the same. Nothing else is: NumPy computes every value, integers and
booleans have their declared types, and constants are those of the model's own precision.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from polycast.importers.onnx.registry import Step
from polycast.importers.onnx.tensors import get_storage_type
from polycast.importers.onnx.values import TypedValue
from polycast.tracing.tensor import Operand


class Replay:
    """The operations that depend on the inputs, with loops and functions unrolled.

    Each value has a slot. No symbolic tensor is kept, so the builder can be freed.
    """

    def __init__(
        self, inputs: Sequence[TypedValue], steps: Sequence[Step], outputs: Mapping[str, TypedValue]
    ) -> None:
        slots: dict[TypedValue | None, int] = {}
        self.constants: list[Operand] = []

        def find_slot(value: TypedValue | None) -> int:
            if value not in slots:
                slots[value] = len(self.constants)
                self.constants.append(value and value.known)
            return slots[value]

        self.inputs = [find_slot(value) if value.known is None else None for value in inputs]
        self.calls = []
        for operator, op, input_type, attributes, results in steps:
            stripped = [v and TypedValue(None, v.known, v.is_real, 0, v.type) for v in op.inputs]
            self.calls.append((
                partial(operator.rule, **attributes),
                replace(op, inputs=stripped, type=input_type, steps=[]),
                list(map(find_slot, op.inputs)),
                [(find_slot(y), None if y.is_real else get_storage_type(y.type)) for y in results],
            ))  # fmt: skip
        self.outputs = {name: find_slot(value) for name, value in outputs.items()}

    def __call__(self, *inputs: Operand) -> dict[str, Operand]:
        values = self.constants.copy()
        for slot, array in zip(self.inputs, inputs, strict=True):
            if slot is not None:
                values[slot] = array
        for rule, op, arguments, targets in self.calls:
            results = rule(op.copy(), *[values[slot] for slot in arguments])
            results = results if isinstance(results, tuple) else (results,)
            for (slot, dtype), y in zip(targets, results, strict=False):
                is_typed = dtype is None or isinstance(y, list)
                values[slot] = y if is_typed else np.asarray(y).astype(dtype)
        return {name: values[slot] for name, slot in self.outputs.items()}

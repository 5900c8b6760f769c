"""PyTorch modules and functions, captured by torch.export and lowered from its ATen operators."""

from typing import Any

import torch

from polycast.importers.spec import Example, InputSpec, ModelSpec, Reference, Trace, TraceCall
from polycast.importers.torch import arithmetic, layers, moving  # noqa: F401  (the rules)
from polycast.importers.torch.capture import Capture
from polycast.importers.torch.interpreter import Interpreter


def read_spec(source: Any, example: Example) -> ModelSpec:
    capture = Capture(source, example)
    interpreter = Interpreter(capture.program)

    def forward(call: TraceCall) -> Trace:
        fixed = {name: capture.make_tensor(name, values) for name, values in call.fixed.items()}
        known = [fixed.get(name) for name in capture.samples]
        positions = [capture.outputs.index(name) for name in call.requested]
        outputs = interpreter.run(call.inputs, known, positions, call.builder)
        samples = [sample.double() for sample in capture.samples.values()]
        reference = Reference(capture.evaluate, samples)
        return Trace(dict(zip(call.requested, outputs, strict=True)), reference)

    input_specs = [
        InputSpec(
            name, tuple(x.shape), (x.float() if x.dtype == torch.bfloat16 else x).numpy().dtype
        )
        for name, x in capture.samples.items()
    ]
    return ModelSpec(input_specs, forward, capture.outputs)

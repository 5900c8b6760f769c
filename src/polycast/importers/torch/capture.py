"""Running torch.export on a private copy of the user's module."""

import copy
import io
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch._decomp import get_decompositions
from torch.distributions import Distribution

from polycast.base.arrays import as_floats
from polycast.base.errors import InputError, ModelError, PolycastError, UnsupportedError
from polycast.importers.signature import Arguments, format_user_line
from polycast.importers.spec import Example, OpenShapeError
from polycast.importers.torch.autograd import (
    AutogradDetector,
    call_with_gradients,
    record_autograd,
)
from polycast.importers.torch.opaque import OpaqueSequences
from polycast.importers.torch.registry import RULES, find_rule
from polycast.tracing.guards import reject_swallowed_errors

_EXPORTING = threading.RLock()  # torch.export patches PyTorch while it runs


class Capture(torch.nn.Module):  # type: ignore[misc]
    """The source as a module from one tensor per argument to a dictionary of tensors.

    An argument that is a tuple of tensors, such as an LSTM's (h, c), is stacked into one.
    """

    def __init__(self, source: Any, example: Example) -> None:
        super().__init__()
        if isinstance(source, torch.export.ExportedProgram):
            source, example = (
                source.module(),
                source.example_inputs[0] if example is None else example,
            )
        if not callable(source):
            raise InputError(f"A {type(source).__name__} is not a model. Give an nn.Module.")
        owner = source.__self__ if isinstance(source, MethodType) else source
        self.source: Any = _copy_module(owner) if isinstance(owner, torch.nn.Module) else owner
        stored = self.parameters(), self.buffers()
        self.weight_types = [w.dtype for w in chain(*stored) if w.is_floating_point()]
        if isinstance(script := self.source, torch.jit.ScriptModule):
            del self.source  # export runs through TorchScript, but not as a submodule
            self.source = partial(script)
        self.method = source.__func__ if isinstance(source, MethodType) else None
        self.autograd = AutogradDetector()
        self.is_guessed = example is None
        self.arguments = Arguments(
            getattr(source, "forward", source), _infer_example(example, source)
        )
        provided = self.arguments.samples
        self.stacked = {name for name, sample in provided.items() if _is_sequence(sample)}
        self.samples = {
            name: self._convert_sample(name, x, len(provided) == 1) for name, x in provided.items()
        }
        with _EXPORTING, _silence_export():
            self.program = self._export_with_retry()
        self.outputs: list[str] = self.program.call_spec.out_spec.context

    def _convert_sample(self, name: str, sample: Example, only: bool) -> Any:
        """Real numbers take the type of the weights."""
        if sample is None:
            raise OpenShapeError(
                f"PyTorch needs a sample of the input {name!r}. Give example=torch.zeros(1, n), "
                "or for several inputs a tuple or a dictionary with a tensor for each."
            )
        if _is_sequence(sample):
            parts = [self._convert_sample(name, part, only) for part in sample]
            if len({part.shape for part in parts}) > 1:
                raise InputError(f"The tensors in {name!r} differ in shape. Pass them separately.")
            return torch.stack(parts)
        if isinstance(sample, np.ndarray) and sample.dtype.kind in "iub" and not only:
            sample = torch.tensor(sample)
        elif not isinstance(sample, torch.Tensor):
            sample = torch.tensor(as_floats(sample, "The example"))
        if sample.is_complex():
            raise InputError(f"The input {name!r} is complex. Give its real and imaginary parts.")
        is_converted = self.weight_types and sample.is_floating_point()
        dtype = self.weight_types[0] if is_converted else sample.dtype
        return sample.detach().to("cpu", dtype, copy=True).contiguous()

    def make_tensor(self, name: str, values: Any) -> Any:
        return torch.tensor(values, dtype=self.samples[name].dtype)

    def forward(self, *inputs: Any) -> dict[str, Any]:
        pairs = zip(self.samples, inputs, strict=True)
        values = [x.unbind() if name in self.stacked else x for name, x in pairs]
        function = self.source if self.method is None else MethodType(self.method, self.source)
        with ExitStack() as stack:
            if torch.compiler.is_exporting():
                stack.enter_context(OpaqueSequences())
                stack.enter_context(self.autograd)
            outputs = self.arguments.call(function, values)
        return {name: _as_tensor(y) for name, y in outputs.items()}

    def evaluate(self, *inputs: Any) -> dict[str, Any]:
        """The outputs as PyTorch computes them. Its random generator is left as it was."""
        with _EXPORTING, torch.no_grad(), torch.random.fork_rng(devices=[]):
            uses_autograd = self.autograd.has_fired
            tensors = list(map(self.make_tensor, self.samples, inputs, strict=False))
            outputs = call_with_gradients(self, tensors) if uses_autograd else self(*tensors)
        return {name: y.double() for name, y in outputs.items()}

    def _export_with_retry(self) -> Any:
        """A sample that the module cannot take is tried again as a batch of one."""
        failures = []
        for _ in range(2):
            try:
                return self._export()
            except PolycastError:
                raise
            except Exception as error:
                if isinstance(refusal := self._translate_error(error), UnsupportedError):
                    raise refusal from error
                failures.append(error)
            self.samples = {k: x.unsqueeze(int(k in self.stacked)) for k, x in self.samples.items()}
        raise self._translate_error(failures[0]) from failures[0]

    def _export(self) -> Any:
        samples = tuple(self.samples.values())

        def export(build_module: Callable[[], Any]) -> Any:
            with torch.random.fork_rng(devices=[]), reject_swallowed_errors(_is_export_error):
                return torch.export.export(build_module(), samples, strict=False)

        try:
            program = export(lambda: self)
        except Exception:
            if not self.autograd.has_fired:
                raise
        if self.autograd.has_fired:
            program = export(lambda: record_autograd(self, samples))
        calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
        if all(find_rule(target) is not None for target in calls):
            return program
        # This removes writes in place, and rewrites each operator without a rule in simpler ones.
        table = torch.export.default_decompositions()
        for name in {key.partition(".")[0] for key in RULES}:
            packet = getattr(torch.ops.aten, name, None)
            for overload in (getattr(packet, o) for o in packet.overloads()) if packet else ():
                if find_rule(overload) is not None and overload in table:
                    del table[overload]
        resizing = [call for call in calls if "upsample" in str(call) and find_rule(call) is None]
        table.update(get_decompositions([call.overloadpacket for call in resizing]))
        return program.run_decompositions(table)

    def _translate_error(self, error: Exception) -> ModelError:
        summary = str(error).strip().partition("\n")[0][:300]
        location = format_user_line(error, torch)
        if "DataDependent" in f"{type(error).__name__} {error}":
            return UnsupportedError(
                "The model uses the value of a tensor as a condition, a size or a Python number "
                f"(data-dependent control flow). Write choices with torch.where.{location}"
            )
        if "is mutated in the forward method" in summary:
            return UnsupportedError(
                "The model keeps state: it writes to a tensor that outlives the call. Pass that "
                f"state as an argument, and return its new value.{location}"
            )
        if "when training" in summary:
            return UnsupportedError(
                "BatchNorm uses the statistics of the batch, so the output for one sample is not "
                "defined. Call model.eval() first, and keep track_running_stats=True."
            )
        return (OpenShapeError if self.is_guessed else ModelError)(
            f"torch.export cannot capture the model ({type(error).__name__}: {summary}). Check "
            f"that it runs on the example, and computes with tensors only.{location}"
        )


@contextmanager
def _silence_export() -> Iterator[None]:
    """Export logs and prints a failure besides raising it, and warns about PyTorch's own layers.
    A policy's distribution tests its parameters, which export would take for control flow."""
    level, validating = logging.root.manager.disable, Distribution._validate_args
    logging.disable(logging.ERROR)
    Distribution.set_default_validate_args(False)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
        Distribution.set_default_validate_args(validating)


def _copy_module(module: torch.nn.Module) -> Any:
    """Tensors, submodules and their containers are copied; anything else is shared."""
    memo = {}
    for part in module.modules():
        for value in vars(part).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # deepcopy refuses these
                memo[id(value)] = value.detach().clone()
            elif not isinstance(
                value,
                torch.Tensor
                | torch.nn.Module
                | dict
                | list
                | tuple
                | set
                | MethodType
                | torch.fx.Graph,
            ):
                memo[id(value)] = value
    try:
        return copy.deepcopy(module, memo).cpu()
    except Exception as error:
        raise ModelError(
            f"The module cannot be copied ({error!s:.200}). Remove the results that it keeps from "
            "earlier calls, or pass a function that calls it, such as lambda x: module(x)."
        ) from error


def _as_tensor(y: Any) -> Any:
    return (
        torch.stack(list(map(_as_tensor, y))) if isinstance(y, list | tuple) else torch.as_tensor(y)
    )


def _is_sequence(sample: Example) -> bool:
    return isinstance(sample, list | tuple) and any(getattr(x, "ndim", 0) for x in sample)


def _infer_example(example: Example, source: Any) -> Any:
    """A chain that starts with a linear layer needs no example."""
    while isinstance(source, torch.nn.Sequential) and len(source):
        source = source[0]
    if example is None and isinstance(source, torch.nn.Linear):
        return np.zeros((1, source.in_features))
    return example


def _is_export_error(error: BaseException) -> bool:
    """A fake tensor raises RuntimeError where a real one has a value: in bool() or .numpy()."""
    return isinstance(error, RuntimeError) and not isinstance(error, NotImplementedError)

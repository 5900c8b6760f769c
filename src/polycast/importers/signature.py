"""Reading a user's Python callable: the names of its inputs and outputs, and where it failed."""

import inspect
import traceback
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from polycast.base.errors import ModelError
from polycast.importers.spec import Example, split_example


class Arguments:
    """The arguments that a callable will be given. `samples` holds each one's sample, by name:
    None if the example leaves out one that has no default."""

    def __init__(self, function: Callable[..., Any], example: Example) -> None:
        try:
            parameters = list(
                inspect.signature(function, annotation_format=Format.STRING).parameters.values()
            )
        except ValueError:  # some compiled functions have no signature
            parameters = []
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if not named or any(p.kind == p.VAR_POSITIONAL for p in parameters):
            self.samples = split_example(example) or {"x": None}
            self._in_order = 0 if isinstance(example, Mapping) else len(self.samples)
            return
        provided = split_example(example, [p.name for p in named])
        needed = [p for p in named if p.name in provided or p.default is p.empty] or named[:1]
        self.samples = {p.name: provided.get(p.name) for p in needed}
        pairs = zip(needed, named, strict=False)
        self._in_order = sum(p is first and p.kind != p.KEYWORD_ONLY for p, first in pairs)

    def as_example(self, values: Sequence[Any]) -> Any:
        """Another example, with one value per sample."""
        if self._in_order == len(values):
            return tuple(values)
        return dict(zip(self.samples, values, strict=True))

    def call(self, function: Callable[..., Any], values: Sequence[Any]) -> dict[str, Any]:
        """The outputs of `function`, by name, for one value per sample."""
        by_name = list(zip(self.samples, values, strict=True))[self._in_order :]
        return _name_outputs(function(*values[: self._in_order], **dict(by_name)))


def _name_outputs(result: Any) -> dict[str, Any]:
    """One array, or a list of numbers, is y. Several arrays are output0, output1 and so on, and a
    dictionary keeps its keys."""
    if isinstance(result, list | tuple) and all(_is_number(item) for item in result):
        return {"y": result}
    if isinstance(result, Mapping):
        leaves = _flatten_outputs(result, "")
    elif isinstance(result, list | tuple):
        leaves = {
            f"output{i}": leaf for i, leaf in enumerate(_flatten_outputs(result, "").values())
        }
    else:
        leaves = {} if result is None else {"y": result}
    if not leaves:
        raise ModelError("The model returns nothing. Make it return an array or a list of numbers.")
    return leaves


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def _flatten_outputs(value: Any, path: str) -> dict[str, Any]:
    if isinstance(value, Mapping):
        items: Any = value.items()
    elif isinstance(value, list | tuple) and not all(map(_is_number, value)):
        items = enumerate(value)
    else:
        return {} if value is None else {path[1:]: value}
    return {k: v for key, item in items for k, v in _flatten_outputs(item, f"{path}.{key}").items()}


def format_user_line(error: Exception, framework: ModuleType) -> str:
    """The last line that `error` passed through outside polycast and the framework, if any."""
    library_directories = [Path(__file__).parents[1], Path(str(framework.__file__)).parent]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.line and not any(map(Path(frame.filename).is_relative_to, library_directories)):
            return f"\nAt line {frame.lineno}, in {frame.name}: {frame.line}"
    return ""

"""The TOML file that states a loop, its initial box, its horizon and its requirements."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polycast.base.errors import InputError, format_list
from polycast.base.names import match_names
from polycast.dynamics.loop import ClosedLoop
from polycast.dynamics.requirements import Always, AtEnd, Avoid, Requirement
from polycast.files.access import PathLike, as_path, read_text
from polycast.graph.model import Model
from polycast.importers import load_model
from polycast.polynomial.box import Box
from polycast.tracing.expressions import build_graph, parse_expression

MAX_FILE_BYTES = 10_000_000

_NUMBER = (int, float)
# Each key, with its TOML types and their description.
_KEYS: dict[str, tuple[type | tuple[type, ...], str]] = {
    "states": (list, "a list of names"),
    "controls": (list, "a list of names"),
    "controller": (str, "a path"),
    "controller_inputs": (list, "a list of names"),
    "plant": (str, "a path"),
    "equations": (dict, "a table"),
    "parameters": (dict, "a table"),
    "disturbances": (dict, "a table"),
    "initial": (dict, "a table"),
    "period": (_NUMBER, "a number"),
    "time": (_NUMBER, "a number"),
    "continuous": (bool, "true or false"),
    "control_error": ((*_NUMBER, list, dict), "a number, or one per control"),
    "requirements": (list, "an array of tables, each headed [[requirements]]"),
}
_REQUIREMENT_KEYS = ("always", "at_end", "avoid")


class LoopFile(NamedTuple):
    """The contents of a loop file.

    Attributes
    ----------
    loop, initial_box, time, requirements
        As for `verify_loop`. `requirements` is empty if the file has none.
    state_names
        The file's `states`.
    model_paths
        The model files that it names.

    Examples
    --------
    >>> import polycast as pc
    >>> problem = pc.dynamics.read_loop_file("examples/pendulum_loop.toml")
    >>> loop, initial_box, time, requirements = problem.arguments
    >>> len(initial_box)
    2
    """

    loop: ClosedLoop
    initial_box: Box
    time: float
    requirements: list[Requirement]
    state_names: tuple[str, ...]
    model_paths: tuple[Path, ...]

    @property
    def arguments(self) -> tuple[ClosedLoop, Box, float, list[Requirement]]:
        """The leading arguments of `verify_loop` and `replace_controller`."""
        return self.loop, self.initial_box, self.time, self.requirements


def read_loop_file(path: PathLike) -> LoopFile:
    """Read the TOML file that `polycast verify-loop` takes. Its equations are parsed, never run.

    Parameters
    ----------
    path
        The file. The paths of models in it are relative to its directory.

    Returns
    -------
    LoopFile

    Raises
    ------
    InputError
        If the file is not TOML, or a key is missing, unknown or of the wrong type.

    Examples
    --------
    >>> import polycast as pc
    >>> problem = pc.dynamics.read_loop_file("examples/pendulum_loop.toml")
    >>> pc.dynamics.verify_loop(*problem.arguments).holds
    True
    """
    text = read_text(path, MAX_FILE_BYTES)
    try:
        return _build_loop_file(tomllib.loads(text), Path(as_path(path)).parent)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _build_loop_file(document: dict[str, Any], directory: Path) -> LoopFile:
    _check_keys(document)
    states = _read_names(document, "states")
    controller = None
    if "controller" in document:
        inputs = _read_names(document, "controller_inputs") or None
        controller = load_model(directory / document["controller"], names=inputs)
    controls = _read_names(document, "controls")
    if controller is not None:
        controls = controls or list(controller.output_names)
        match_names(controller.output_names, controls, "The controller's outputs")
    elif controls:
        raise InputError("controls needs a controller. For constant inputs, use [parameters].")
    parameters = {
        name: _read_number(value, f"parameters.{name}")
        for name, value in document.get("parameters", {}).items()
    }
    disturbances = document.get("disturbances", {})
    names = [*states, *controls, *disturbances]
    if repeated := sorted({n for n in names if [*names, *parameters].count(n) > 1}):
        raise InputError(f"The name {format_list(repeated)} is used twice. Rename one.")
    if "plant" in document:
        plant = load_model(directory / document["plant"])
        if match_names(plant.input_names, names, "The plant's inputs") != list(range(len(names))):
            raise InputError(
                f"The plant takes {format_list(plant.input_names)}. List the states, controls and "
                "disturbances in that order."
            )
        plant = load_model(plant, names=names)
    else:
        plant = _parse_equations(document["equations"], states, names, parameters)
    loop = ClosedLoop(
        plant,
        controller,
        document.get("period"),
        disturbance=_read_box(disturbances, list(disturbances), "disturbances")
        if disturbances
        else None,
        control_error=document.get("control_error"),
        continuous=document.get("continuous", True),
    )
    box = _read_box(document["initial"], states, "initial")
    requirements = [
        _read_requirement(table, f"requirements[{index}]", parameters)
        for index, table in enumerate(document.get("requirements", []))
    ]
    paths = tuple(directory / document[key] for key in ("plant", "controller") if key in document)
    time = _read_number(document["time"], "time")
    return LoopFile(loop, box, time, requirements, tuple(states), paths)


def _check_keys(document: Mapping[str, Any]) -> None:
    for key, value in document.items():
        if key not in _KEYS:
            raise InputError(f"The key {key!r} is unknown. The keys are: {', '.join(_KEYS)}.")
        types, description = _KEYS[key]
        if not isinstance(value, types) or isinstance(value, bool) != (types is bool):
            raise InputError(f"{key} must be {description}; got {value!r:.60}.")
        # A line such as "period = 0.1" below a table's heading belongs to that table.
        names = [*_read_names(document, "states"), *document]
        entries = document[key] if types is dict else ()
        if misplaced := [name for name in entries if name in _KEYS and name not in names]:
            raise InputError(f"{misplaced[0]} is inside [{key}]. Move it above the first table.")
    for key in ("states", "initial", "time"):
        if not document.get(key) and document.get(key) != 0:
            raise InputError(f"{key} is missing or empty; expected {_KEYS[key][1]}.")
    if ("plant" in document) == ("equations" in document):
        raise InputError('Give either [equations] or plant = "FILE", and not both.')


def _read_names(document: Mapping[str, Any], key: str) -> list[str]:
    names: list[str] = document.get(key, [])
    if not (isinstance(names, list) and all(isinstance(n, str) and n.strip() for n in names)):
        raise InputError(f"{key} must be a list of names; got {names!r:.60}.")
    return names


def _read_number(value: object, key: str) -> float:
    if isinstance(value, bool) or not isinstance(value, _NUMBER) or not abs(value) < 1e308:
        raise InputError(f"{key} must be a finite number; got {value!r:.60}.")
    return float(value)


def _order_entries(table: Mapping[str, Any], names: Sequence[str], key: str) -> list[Any]:
    entries = list(table.values())
    return [entries[index] for index in match_names(list(table), names, f"[{key}]")]


def _read_box(table: Mapping[str, Any], names: Sequence[str], key: str) -> Box:
    """Each entry is [lower, upper], or one number."""
    bounds = []
    for name, entry in zip(names, _order_entries(table, names, key), strict=True):
        pair = entry if isinstance(entry, list) else [entry, entry]
        bounds.append([_read_number(value, f"{key}.{name}") for value in pair])
        if len(pair) != 2 or pair[0] > pair[1]:
            raise InputError(f"{key}.{name} must be [lower, upper] or a number; got {entry!r:.60}.")
    return Box(*np.transpose(bounds))


def _parse_equations(
    table: Mapping[str, Any], states: list[str], names: list[str], parameters: Mapping[str, float]
) -> Model:
    variables, expressions = {name: index for index, name in enumerate(names)}, []
    for name, text in zip(states, _order_entries(table, states, "equations"), strict=True):
        if not isinstance(text, str):
            text = repr(_read_number(text, f"equations.{name}, if not text,"))
        try:
            expressions.append(parse_expression(text, variables, parameters))
        except InputError as error:
            raise InputError(f"equations.{name}: {error}") from error
    return Model(build_graph(expressions, len(names)), input_names=names)


def _read_requirement(table: object, key: str, parameters: Mapping[str, float]) -> Requirement:
    entries = dict(table) if isinstance(table, dict) else {}
    during = entries.pop("during", None) if "at_end" not in entries else None
    if len(entries) != 1 or next(iter(entries)) not in _REQUIREMENT_KEYS:
        raise InputError(
            f"{key} must have one of the keys {', '.join(_REQUIREMENT_KEYS)}, and may have during "
            f"with always or avoid; got {table!r:.80}."
        )
    ((kind, condition),) = entries.items()
    texts = condition if isinstance(condition, list) else [condition]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise InputError(f"{key}.{kind} must be a text or a list of texts; got {condition!r:.60}.")

    def substitute_parameter(match: re.Match[str]) -> str:
        value = parameters.get(match[0])
        return match[0] if value is None else f"({value!r})" if value < 0 else repr(value)

    # With the values written out, a report or a C header states the requirement in full.
    texts = [re.sub(r"\b[^\W\d]\w*", substitute_parameter, text) for text in texts]
    if kind == "at_end":
        return AtEnd(texts)
    return Always(texts, during) if kind == "always" else Avoid(texts, during)

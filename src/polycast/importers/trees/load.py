"""Recognise a tree ensemble, and read it with the reader for its library."""

import mmap
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from polycast.base.errors import ModelError, PolycastError, UnsupportedError
from polycast.importers.trees.ensemble import TreeEnsemble

READ_TIMEOUT_SECONDS = 120.0  # and one more for each megabyte
_SKLEARN_CLASSES = {
    "BaseDecisionTree", "ForestClassifier", "ForestRegressor", "BaseGradientBoosting",
    "BaseHistGradientBoosting", "AdaBoostClassifier", "BaggingClassifier", "BaggingRegressor",
}  # fmt: skip
_PREDICT_METHODS = ("predict", "predict_proba", "decision_function")
_READ_ERRORS = (AttributeError, LookupError, TypeError, ValueError)


def find_tree_library(source: object) -> str | None:
    """Name the reader for a tree ensemble: an object, a pipeline that ends in one, or a file."""
    if isinstance(source, str | os.PathLike):
        return _find_file_library(Path(source))
    if isinstance(source, TreeEnsemble):
        return source.library
    estimator = _unwrap_estimator(source)[1]
    for base in type(estimator).__mro__:
        package = base.__module__.partition(".")[0]
        if package in ("xgboost", "lightgbm") and hasattr(estimator, "predict"):
            return package
        if package == "sklearn" and base.__name__ in _SKLEARN_CLASSES:
            members = getattr(estimator, "estimators_features_", None) and estimator.estimators_
            return package if not members or hasattr(members[0], "tree_") else None
        if base.__name__ == "ModelProto":
            is_tree = any(node.op_type.startswith("TreeEnsemble") for node in estimator.graph.node)
            return "onnx" if is_tree else None
    return None


def load_ensemble(source: object, library: str) -> TreeEnsemble:
    """Read what `find_tree_library` recognised, and compare it with the library's predictions."""
    if isinstance(source, TreeEnsemble):
        return source
    if isinstance(source, str | os.PathLike):
        # The compiled libraries can abort the process on a damaged file.
        read = read_file if library == "onnx" else _read_file_in_subprocess
        return read(Path(source), library)
    steps, estimator = _unwrap_estimator(source)
    for name in _PREDICT_METHODS:
        method = getattr(estimator, name, None)
        if method is not None and not getattr(method, "__module__", "").startswith(library):
            raise UnsupportedError(
                f"{type(estimator).__name__} overrides {name}, so it is not a plain sum of trees. "
                "Give budget= (--budget) to sample it as a black box."
            )
    try:
        ensemble: TreeEnsemble = _import_reader(library).read_ensemble(estimator)
    except PolycastError:
        raise
    except _READ_ERRORS as error:
        raise ModelError(
            f"Cannot read the trees of the {type(estimator).__name__} ({type(error).__name__}: "
            f"{error}). Fit it first, with the installed release of {library}."
        ) from error
    if not steps:
        return ensemble
    steps += [] if ensemble.transform is None else [ensemble.transform]
    names = getattr(source, "feature_names_in_", None)
    return replace(
        ensemble,
        transform=lambda rows: reduce(lambda table, step: step(table), steps, rows),
        input_names=None if names is None else list(names),
        input_count=getattr(source, "n_features_in_", None),
    )


def read_file(path: Path, library: str) -> TreeEnsemble:
    reader = _import_reader(library)
    try:
        ensemble: TreeEnsemble = reader.read_ensemble(reader.open_file(path))
    except PolycastError:
        raise
    except Exception as error:  # each library has errors of its own
        cause = (str(error).splitlines() or [""])[0]
        raise ModelError(
            f"{path} is damaged, or is not a model of {library} ({type(error).__name__}: "
            f"{cause:.200}). Save the model again."
        ) from error
    return ensemble


def _import_reader(library: str) -> Any:
    return import_module(f"polycast.importers.trees.{library}")


def _unwrap_estimator(source: Any) -> tuple[list[Callable[[Any], Any]], Any]:
    """Return the transforms of the pipelines around the final estimator, and that estimator."""
    steps: list[Callable[[Any], Any]] = []
    while type(source).__module__.startswith("sklearn."):
        if type(source).__name__ == "FrozenEstimator":
            source = source.estimator
        elif hasattr(source, "best_estimator_"):
            source = source.best_estimator_
        elif type(source).__name__ == "Pipeline":
            parts = [part for _, part in source.steps[:-1] if part not in (None, "passthrough")]
            steps, source = steps + [part.transform for part in parts], source.steps[-1][1]
        else:
            break
    return steps, source


def _find_file_library(path: Path) -> str | None:
    with suppress(OSError, ValueError), open(path, "rb") as stream:
        start = stream.read(64)
        if start.startswith((b"tree\n", b"tree\r\n")):
            return "lightgbm"
        if start.startswith(b"{") and b"learner" in start:
            return "xgboost"
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content.find(b"TreeEnsemble") >= 0 and content.find(b"ai.onnx.ml") >= 0:
                return "onnx"
    return None


def _read_file_in_subprocess(path: Path, library: str) -> TreeEnsemble:
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "ensemble")
        command = [sys.executable, "-P", "-m", __package__, library, str(path), str(output)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        timeout = READ_TIMEOUT_SECONDS + path.stat().st_size / 1e6
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(command, env=environment, capture_output=True, timeout=timeout)
        if not output.exists():
            raise ModelError(f"{path} is damaged: {library} crashed on it. Save the model again.")
        result: TreeEnsemble | PolycastError = pickle.loads(
            output.read_bytes()
        )  # our own process's
    if isinstance(result, PolycastError):
        raise result
    return result

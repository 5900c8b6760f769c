""".nnet files: dense ReLU networks in text, with the scaling of their inputs and outputs.

After comment lines that start with //, the lines are: the counts of layers, inputs and outputs; the
layer sizes; an unused flag; the inputs' minima; their maxima; the means; the ranges; and then each
layer's weights, row by row, and biases. The last mean and the last range belong to the outputs.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import ModelError
from polycast.files.access import PathLike
from polycast.importers.containers import read_model_file
from polycast.importers.spec import Example, InputSpec, ModelSpec, Trace, TraceCall

MAX_FILE_BYTES = 2**30


def read_spec(source: PathLike, example: Example) -> ModelSpec:
    data = read_model_file(Path(source), MAX_FILE_BYTES, "Convert it to ONNX.")
    try:
        (minima, maxima, means, ranges), layers = _parse_nnet(data.decode("utf-8-sig", "replace"))
    except ValueError as error:
        raise ModelError(
            f"{source} is not a whole .nnet file: {str(error)[:200]}. Export or download it again."
        ) from error

    def forward(call: TraceCall) -> Trace:
        x = (np.clip(call.inputs[0], minima, maxima) - means[:-1]) / ranges[:-1]
        for weights, bias in layers[:-1]:
            x = np.maximum(x @ weights.T + bias, 0.0)
        weights, bias = layers[-1]
        return Trace({"y": (x @ weights.T + bias) * ranges[-1] + means[-1]})

    counts = {"Clip": 1, "Dense": len(layers), "ReLU": len(layers) - 1}
    limits = np.stack([minima, maxima])
    return ModelSpec([InputSpec("x", minima.shape)], forward, ["y"], layers=counts, limits=limits)


def _parse_nnet(text: str) -> tuple[list[Floats], list[tuple[Floats, Floats]]]:
    lines = [line.rstrip(", \t") for line in map(str.strip, text.splitlines())]
    lines = [line for line in lines if line and not line.startswith("//")]
    if len(lines) < 9:
        raise ValueError("it ends before its weights")
    counts, sizes = ([int(cell) for cell in line.split(",")] for line in lines[:2])
    if min(sizes) < 1 or len(sizes) < 2 or counts[:3] != [len(sizes) - 1, sizes[0], sizes[-1]]:
        raise ValueError("its counts and its layer sizes disagree")
    if len(lines) != (expected := 7 + 2 * sum(sizes[1:])):
        raise ValueError(f"it has {len(lines):,} lines of numbers, and its sizes need {expected:,}")

    minima, maxima = _parse_rows(lines[3:5], sizes[0], finite=False)
    means, ranges = _parse_rows(lines[5:7], sizes[0] + 1)
    if not ((minima <= maxima) & (minima < np.inf) & (maxima > -np.inf) & (ranges[:-1] != 0)).all():
        raise ValueError("an input has a minimum above its maximum, or a range of 0")
    layers, start = [], 7
    for width, height in pairwise(sizes):
        middle, stop = start + height, start + 2 * height
        layers.append(
            (_parse_rows(lines[start:middle], width), _parse_rows(lines[middle:stop], 1)[:, 0])
        )
        start = stop
    return [minima, maxima, means, ranges], layers


def _parse_rows(lines: list[str], width: int, finite: bool = True) -> Floats:
    rows = np.loadtxt(lines, delimiter=",", comments=None, ndmin=2)
    if rows.shape[1] != width:
        raise ValueError(f"a line has {rows.shape[1]} numbers instead of {width}")
    if finite and not np.isfinite(rows).all():
        raise ValueError("a number is not finite")
    return rows

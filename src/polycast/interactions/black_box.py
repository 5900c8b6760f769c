"""A model that can only be called, as a function of a batch of encoded rows."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polycast.base.arrays import Floats, as_floats, as_names
from polycast.base.errors import ModelError, PolycastError
from polycast.importers.rows import RowCodec

METHODS = ("predict_proba", "decision_function", "predict")  # an estimator's first is called
MAX_PROBE_CALLS = 13  # rows that `detect_calling_convention` and the count of outputs evaluate


@dataclass(frozen=True)
class BlackBox:
    """Calls `predict` on a batch, or on each point, and checks what it returns."""

    predict: Callable[[Any], Any]
    codec: RowCodec
    pointwise: bool = False

    def __call__(self, points: Floats) -> Floats:
        try:
            if self.pointwise:
                outputs = [self.predict(point) for point in points]
            else:
                outputs = self.predict(self.codec.decode_rows(points))
        except PolycastError:
            raise
        except Exception as error:
            raise ModelError(
                f"The model failed on a corner ({type(error).__name__}: {error}). Check that at "
                "and baseline hold values that it takes, one per input."
            ) from error
        values = as_floats(outputs, "The model's outputs (for labels, give predict_proba)")
        if values.ndim == 0 or len(values) != len(points) or values.size == 0:
            raise ModelError(
                f"The model gave shape {values.shape} for {len(points)} points. "
                "Make it return one row of values per point."
            )
        return values.reshape(len(points), -1)


def detect_calling_convention(function: BlackBox, at: Floats, baseline: Floats) -> BlackBox:
    """A function takes a batch if each row's result is the same alone as among others."""
    count = 5 if len(at) == 4 else 4  # never square, where a transpose would go unseen
    probe = np.where(np.random.default_rng(0).random((count, len(at))) < 0.5, at, baseline)
    probe[0], probe[-1] = baseline, at
    with suppress(PolycastError):
        together = function(probe.copy())
        alone = np.concatenate([function(row[None].copy()) for row in probe])
        tolerance = 1e-5 * np.abs(np.nan_to_num(alone)).max()  # float32 sums vary with the batch
        if together.shape == alone.shape and np.allclose(together, alone, 0, tolerance, True):
            return function
    pointwise = replace(function, pointwise=True)
    pointwise(probe[:1])  # a function that takes neither fails here, with its own message
    return pointwise


def get_output_names(predict: Callable[[Any], Any], count: int) -> tuple[str, ...]:
    """Name the outputs after the classes, if `predict` is a classifier's method for them."""
    owner, method = getattr(predict, "__self__", None), getattr(predict, "__name__", "")
    classes = getattr(owner, "classes_", None)
    if isinstance(classes, np.ndarray) and method != "predict":
        is_by_pair = getattr(owner, "decision_function_shape", "") == "ovo"
        if len(classes) == count and not (is_by_pair and method == "decision_function"):
            return as_names(classes.tolist(), count, "y")
        if (len(classes), count) == (2, 1):  # the score of the second class
            return (str(classes[1]),)
    target = getattr(owner, "target_name_", None)  # of a polynomial machine
    return as_names(None if target is None else [target], count, "y")

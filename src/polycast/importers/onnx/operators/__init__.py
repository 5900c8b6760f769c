"""The rules, one family to a file. Importing this package registers them."""

from polycast.importers.onnx.operators import (  # noqa: F401
    classical,
    constants,
    elementwise,
    images,
    indexing,
    linear,
    recurrent,
    reductions,
    shapes,
)

"""What NumPy's functions mean on symbolic tensors. Importing this package registers them."""

from polycast.tracing.numpy_rules import arithmetic, choices, linalg, moving, products  # noqa: F401
from polycast.tracing.numpy_rules.reductions import reduce_axes

__all__ = ["reduce_axes"]

"""The symbolic tensor, whose NumPy operations build a graph."""

from polycast.tracing import numpy_rules  # noqa: F401  (registers the tensor's rules)

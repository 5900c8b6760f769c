"""The public result classes, and thin public functions over the packages below."""

# Each class registers itself with `result.wrap_result`, so that an operation can return any kind.
from polycast.api import multilinear, piecewise, polynomial

__all__ = ["multilinear", "piecewise", "polynomial"]

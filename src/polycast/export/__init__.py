"""Polynomials as code and data for other tools. Inputs are absolute in every format."""

from polycast.export.c_functions import c_error_bound, evaluate_int32
from polycast.export.formats import FORMATS, export

__all__ = ["FORMATS", "c_error_bound", "evaluate_int32", "export"]

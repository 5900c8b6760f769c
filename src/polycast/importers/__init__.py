"""From a framework's model to the graph. Only this package knows the frameworks."""

from polycast.importers.load import ModelSource, load_model, load_model_at
from polycast.importers.source import MismatchError, check_source

__all__ = ["MismatchError", "ModelSource", "check_source", "load_model", "load_model_at"]

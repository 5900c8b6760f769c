"""Models as polynomials over binary features, and polynomial machines that learn."""

from importlib import import_module
from typing import Any

# Names load on first use, so that `multilinear` imports neither scikit-learn nor SciPy.
_MODULES = {
    "form": ("Factors", "Form"),
    "polynomial_forms": (
        "FactorizationMachine", "FullPolynomial", "LinearModel", "MultiViewMachine",
    ),
    "network_forms": ("DeepNetwork", "HiddenLayerNetwork", "Perceptron"),
    "analysis": (
        "cube_losses", "error_by_order", "hoeffding_coverage", "hoeffding_probability",
        "hoeffding_radius",
    ),
    "constructions": (
        "perceptron_derivative", "product_network", "shallow_copy", "sigmoid_derivative",
        "sigmoid_terms", "xor_fits",
    ),
}  # fmt: skip
__all__ = sorted(name for names in _MODULES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

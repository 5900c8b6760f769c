"""The forms that are polynomials on the cube only: ψ is the Möbius transform, of length 2^d."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.multilinear import Multilinear
from polycast.base.arrays import Floats, Indices, as_points
from polycast.graph.model import Model
from polycast.graph.nodes import Linear
from polycast.importers import ModelSource, load_model
from polycast.interactions.polynomials import as_binary
from polycast.machines.form import Form, as_parameter, is_sparse
from polycast.polynomial import subsets
from polycast.tracing.tensor import apply_function


class CubeForm(Form):
    """κ holds every product of distinct features."""

    @property
    def dimension(self) -> int:
        return 1 << self.n_inputs

    @property
    def interaction_order(self) -> int:
        return self.n_inputs

    def psi(self) -> Floats:
        return self.to_multilinear().coefficients

    def kappa(self, points: Any) -> Floats:
        rows, _ = as_points(points.toarray() if is_sparse(points) else points, self.input_names)
        as_binary(rows, self.input_names, "Between the corners use `taylor` or `approximate`.")
        return super().kappa(points)

    def to_polynomial(self) -> Multilinear:
        """Return ψ·κ as an explicit polynomial, equal to the form on the corners of the cube."""
        return self.to_multilinear()

    def _members(self) -> Indices:
        return subsets.get_members(np.arange(self.dimension), self.n_inputs, self.n_inputs)


class HiddenLayerNetwork(CubeForm):
    """The network σ(x·weights + thresholds)·mixing + bias.

    Parameters
    ----------
    weights : array_like of shape (inputs, units)
    thresholds : array_like of shape (units,)
    mixing : array_like of shape (units, outputs) or (units,)
    bias : float or array_like of shape (outputs,)
        One more parameter, which the plain network does not have.

    Examples
    --------
    >>> import polycast as pc
    >>> pc.machines.HiddenLayerNetwork([[1.0, -1.0]], [0, 0], [1, 1])([3]).round(6)
    array([1.])
    """

    name = "network"
    fields = ("weights", "thresholds", "mixing", "bias")

    def __init__(
        self, weights: ArrayLike, thresholds: ArrayLike, mixing: ArrayLike, bias: ArrayLike = 0.0
    ) -> None:
        self.weights = as_parameter(weights, "The weights", (None, None))
        self.thresholds = as_parameter(thresholds, "The thresholds", self.weights.shape[1:])
        self.mixing = as_parameter(mixing, "mixing", (len(self.thresholds), None))
        self.bias = as_parameter(bias, "The bias", self.mixing.shape[1:])
        self.center = np.zeros(len(self.weights))
        self.named(None)

    @property
    def n_parameters(self) -> int:
        units = self.weights.size + self.thresholds.size + self.mixing.size
        return units + (self.n_outputs if self.bias.any() else 0)

    @property
    def _width(self) -> int:
        return len(self.mixing)

    def scores(self, offsets: Any) -> Any:
        return (
            apply_function(offsets @ self.weights + self.thresholds, "sigmoid") @ self.mixing
            + self.bias
        )


class Perceptron(HiddenLayerNetwork):
    """One unit, σ(x·weights + thresholds).

    Parameters
    ----------
    weights : array_like of shape (inputs,)
    thresholds : float
    mixing, bias : array_like
        These only set the output's range.

    Examples
    --------
    >>> import polycast as pc
    >>> pc.machines.Perceptron([1.0]).psi().ravel().round(3)
    array([0.5  , 0.231])
    """

    name = "perceptron"

    def __init__(
        self,
        weights: ArrayLike,
        thresholds: ArrayLike = 0.0,
        mixing: ArrayLike = ((1.0,),),
        bias: ArrayLike = 0.0,
    ) -> None:
        super().__init__(as_parameter(weights, "The weights", (None, 1)), thresholds, mixing, bias)

    @property
    def n_parameters(self) -> int:
        return self.n_inputs + 1


class DeepNetwork(CubeForm):
    """Any model as a form. The transform needs no shallow copy of it.

    Parameters
    ----------
    model
        Anything that `load_model` takes.
    **options
        Keywords of `load_model`.

    Examples
    --------
    >>> import polycast as pc
    >>> form = pc.machines.DeepNetwork(lambda x: x[0] * x[1], example=[0.0, 0.0])
    >>> form.psi().ravel()
    array([0., 0., 0., 1.])
    """

    def __init__(self, model: ModelSource, **options: Any) -> None:
        self.model: Model = load_model(model, **options)
        self.center, self.bias = np.zeros(self.model.n_inputs), np.zeros(self.model.n_outputs)
        self.named(self.model.input_names, self.model.output_names)

    @property
    def n_parameters(self) -> int:
        """The weights and biases stored in the graph; a matrix used at many steps counts once."""
        nodes = [node for node in self.model.graph.nodes if isinstance(node, Linear)]
        arrays = [linear_map.weights for node in nodes for _, linear_map in node.terms]
        arrays = [a for a in arrays if a.ndim > 1 or not (a == 1).all()]  # ones only move values
        arrays += [node.bias for node in nodes if node.bias is not None]
        return sum({id(array): array.size for array in arrays}.values())

    @property
    def _width(self) -> int:
        return self.n_inputs

    def scores(self, offsets: Any) -> Any:
        return self.model(offsets.toarray() if is_sparse(offsets) else offsets)

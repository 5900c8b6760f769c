"""Enclosures of the Jacobian of a plain ReLU network, for many cells at once.

On a cell each activation is h = λu + μ ± e with the slope λ + δ, where δ is 0 unless the neuron is
unstable. The network with the slopes λ is linear. One matrix per layer holds its response A to each
input and to each earlier unstable neuron s. With T_s the gradient of that neuron's argument,

    u = c + Σ_i A_i (x_i - centre_i) + Σ_s A_s e_s ξ_s,        ∇u = A_inputs + Σ_s A_s δ_s T_s.

Each δ_s is one generator for all entries of the Jacobian, so a single kink is enclosed exactly.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import (
    ROUNDING_ERROR,
    WEIGHT_ERROR,
    compute_center_radius,
    inflate_bound,
)
from polycast.enclosure.matrix_norms import MatrixZonotopes
from polycast.graph.nodes import Elementwise, Graph, Linear
from polycast.tracing.derivatives.tangents import count_products

MAX_WIDTH = 1024


class Layer(NamedTuple):
    """x @ weights + bias, and then a leaky ReLU with `leak` in [0, 1), unless that is None."""

    weights: Floats
    bias: Floats
    leak: float | None = None


class ReluJacobians(NamedTuple):
    matrices: MatrixZonotopes  # (cells, outputs, variables)
    is_empty: NDArray[np.bool_]  # whether no point of the cell has the assumed signs
    split_scores: Floats  # (cells, variables)
    unstable_counts: Indices
    strongest: Indices  # the unstable neuron that widens the enclosure most, or -1


class _Changes(NamedTuple):
    """δ_s T_s = centre + generator · ξ_s ± radius, each as (cells, variables, unstable neurons)."""

    center: Floats
    generator: Floats
    radius: Floats
    shares: Floats  # of each variable in the width of the neuron's argument; only for splitting


def extract_relu_layers(graph: Graph) -> list[Layer] | None:
    """Return `graph` as a chain of layers that ends in a linear one; None for any other graph."""
    if graph.max_width > MAX_WIDTH:
        return None
    layers: list[Layer] = []
    for position, node in enumerate(graph.nodes[1:]):
        identity, zeros = np.eye(graph.nodes[position].size), np.zeros(node.size)
        if node.sources != (position,):
            return None
        if isinstance(node, Linear):
            linear_map, weights = node.terms[0][1], np.zeros((len(identity), node.size))
            if count_products(linear_map, identity, node.size).max() > 1:  # the sum would round
                return None
            linear_map.add_to(weights, identity)
            layers.append(Layer(weights, zeros if node.bias is None else node.bias))
        elif isinstance(node, Elementwise) and node.function.name in ("relu", "leaky_relu"):
            leak, *_ = *node.function.parameters, 0.0
            if not (0 <= leak < 1 and layers and layers[-1].leak is None):
                return None
            layers[-1] = layers[-1]._replace(leak=leak)
        else:
            return None
    if layers[-1].leak is not None:
        layers.append(Layer(np.eye(graph.n_outputs), np.zeros(graph.n_outputs)))
    return layers


@np.errstate(all="ignore")
def enclose_relu_jacobian(
    layers: list[Layer], lower: Floats, upper: Floats, variables: Indices, signs: NDArray[np.int8]
) -> ReluJacobians:
    """Enclose the Jacobians at the points of (cells, inputs) boxes where the neurons' arguments
    have the (cells, neurons) `signs`. A sign of 0 is no condition."""
    count, n, rows = len(lower), len(variables), np.arange(len(lower))[:, None]
    is_empty, neurons, first = np.zeros(count, np.bool_), np.zeros((count, 0), np.int64), 0
    center, radius = compute_center_radius(lower, upper)
    responses = np.eye(center.shape[1])[variables] * np.ones(
        (count, 1, 1)
    )  # (cells, rows, neurons)
    sizes = radius[:, variables]  # the half-width that each row of `responses` multiplies
    changes = _Changes._make(np.zeros((4, count, n, 0)))
    unstable = np.zeros((count, 0), np.int64)  # of the last layer, which have no rows yet
    # Per cell, bounds on a layer's values and gradients, and on their rounding so far.
    magnitudes = np.stack([(np.abs(center) + radius).max(axis=1), np.ones(count)])
    errors = np.zeros((2, count))
    for weights, bias, leak in layers:
        # A relaxation's few roundings are charged to the next layer, with those of its sums.
        relative = WEIGHT_ERROR + (len(weights) + sizes.shape[1] + 32) * ROUNDING_ERROR
        errors = (errors + relative * magnitudes) * np.abs(weights).sum(axis=0).max()
        errors[0] += relative * np.abs(bias).max()
        errors = inflate_bound(errors)
        center = center @ weights + bias
        responses = (responses.reshape(-1, len(weights)) @ weights).reshape(count, -1, len(bias))
        responses = np.concatenate([responses, weights[unstable]], axis=1)
        spans, unstable = np.abs(responses), unstable[:, :0]
        radius = inflate_bound(np.vecmat(sizes, spans) + errors[0, :, None])
        extents = np.abs(changes.center) + np.abs(changes.generator) + changes.radius
        factors = np.hstack([np.ones((count, n)), extents.max(axis=1)])
        magnitudes = np.stack([2 * (np.abs(center) + radius), np.vecmat(factors, spans)]).max(
            axis=2
        )
        if leak is None:
            continue
        assumed, is_unstable = signs[:, first : first + len(bias)], ~(np.abs(center) > radius)
        is_empty |= (~is_unstable & (assumed * center < 0)).any(axis=1)
        is_unstable &= assumed == 0
        unstable = np.argsort(~is_unstable, axis=1, stable=True)[:, : is_unstable.sum(axis=1).max()]
        middle, half, flags = (
            center[rows, unstable],
            radius[rows, unstable],
            is_unstable[rows, unstable],
        )
        slopes = np.where(np.where(assumed == 0, center, assumed) > 0, 1.0, leak)
        chords = np.clip(leak + (1 - leak) * (0.5 + middle / (2 * half)), leak, 1.0)
        slopes[rows, unstable] = chords = np.where(flags, chords, slopes[rows, unstable])
        # h - λu is convex and is 0 at the kink, so it lies between 0 and its larger end.
        gaps = (
            flags
            * np.maximum((1 - chords) * (half + middle), (chords - leak) * (half - middle))
            / 2
        )
        shifts, widths = (
            flags * ((1 + leak) / 2 - chords),
            flags * ((1 - leak) / 2 + 4 * ROUNDING_ERROR),
        )
        selected = responses.mT[rows, unstable].mT
        gradients = selected[:, :n] + changes.center @ selected[:, n:]
        spreads = (np.abs(changes.generator) + changes.radius) @ np.abs(selected[:, n:])
        spreads += (errors[1] + relative * magnitudes[1])[:, None, None]
        shares = np.abs(selected[:, :n]) * sizes[:, :n, None]
        added = (
            gradients * shifts[:, None],
            gradients * widths[:, None],
            inflate_bound(spreads * (np.abs(shifts) + widths)[:, None]),
            shares / (shares.sum(axis=1, keepdims=True) + 1e-300),
        )
        changes = _Changes._make(
            np.concatenate(pair, axis=2) for pair in zip(changes, added, strict=True)
        )
        sizes = np.hstack([sizes, gaps])
        neurons = np.hstack([neurons, np.where(flags, first + unstable, -1)])
        first += len(bias)
        responses *= slopes[:, None]
        center *= slopes
        center[rows, unstable] += gaps
    symbols = responses[:, n:]
    spreads = changes.radius @ spans[:, n:] + (errors[1] + relative * magnitudes[1])[:, None, None]
    spreads[~(magnitudes[0] < 1e300)] = np.inf
    matrices = MatrixZonotopes(
        (responses[:, :n] + changes.center @ symbols).mT,
        symbols[..., None] * changes.generator.mT[:, :, None],
        inflate_bound(spreads.mT),
    )
    effects = spans[:, n:].sum(axis=2) * (np.abs(changes.generator) + changes.radius).sum(axis=1)
    scores = np.matvec(changes.shares, effects)
    effects = np.where(neurons >= 0, effects, -1.0)
    strongest = neurons[rows[:, 0], effects.argmax(axis=1)] if neurons.size else np.full(count, -1)
    return ReluJacobians(matrices, is_empty, scores, (neurons >= 0).sum(axis=1), strongest)

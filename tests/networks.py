"""Seeded networks for tests."""

from itertools import pairwise

import numpy as np

import polycast as pc
from polycast.tracing.activations import softmax
from polycast.tracing.tensor import apply_function, create_input_tensors, finish_graph


def make_random_layers(sizes, seed=0):
    """(weights, bias) per layer: weights of variance 1/fan-in, biases 0.3 × normal."""
    rng = np.random.default_rng(seed)
    return [
        (rng.normal(size=(m, n)) / np.sqrt(m), 0.3 * rng.normal(size=n)) for m, n in pairwise(sizes)
    ]


def make_dense_model(layers, activation="tanh"):
    """The network with this activation after every layer but the last."""

    def forward(x):
        for weights, bias in layers[:-1]:
            x = apply_function(x @ weights + bias, activation)
        return x @ layers[-1][0] + layers[-1][1]

    return pc.load_model(forward, example=np.zeros(len(layers[0][0])))


def make_random_model(seed, n_inputs=None, steps=5, widths=(2, 3, 5, 18)):
    """A random graph with every kind of node and map, shared values and skipped layers."""
    rng = np.random.default_rng(seed)
    n_inputs = n_inputs or int(rng.integers(1, 4))

    def layer(x, width):
        return x @ (rng.normal(size=(x.size, width)) / np.sqrt(x.size)) + rng.normal(size=width) / 3

    def activate(x):
        return apply_function(
            x, rng.choice(["tanh", "sigmoid", "softplus", "sin", "erf", "elu", "atan"])
        )

    def grow(x, earlier):
        width = int(rng.choice(widths))
        u = layer(x, width)
        return [
            lambda: activate(u),
            lambda: activate(u) + layer(earlier, width),
            lambda: activate(u) * layer(earlier, width),
            lambda: u * u[::-1] / 2,
            lambda: softmax(u),
            lambda: np.maximum(activate(u), layer(earlier, width)),
            lambda: np.where(u > 0, np.cos(u), u * u),
            lambda: apply_function(u, "leaky_relu", 0.2) * rng.normal(size=width),
            lambda: u / np.sqrt(np.mean(u * u) + 1),
            lambda: activate(np.stack([u, -u, u * 0.5]) @ rng.normal(size=(width, 3))).T.ravel(),
            lambda: np.concatenate([np.log(1 + u * u), earlier[:1]]),
        ][rng.integers(11)]()

    (x,) = create_input_tensors([(n_inputs,)])
    values = [x]
    for _ in range(steps):
        values.append(grow(values[-1], values[rng.integers(len(values))]))
    return pc.Model(finish_graph(x.builder, [layer(values[-1], int(rng.integers(1, 4)))]))

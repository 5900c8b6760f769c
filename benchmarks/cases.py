"""The networks that the expansion benchmarks use."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    name: str
    sizes: tuple[int, ...]
    order: int
    activation: str = "tanh"

    def __str__(self):
        return (
            f"{self.name}: {'-'.join(map(str, self.sizes))} {self.activation}, order {self.order}"
        )

    def layers(self):
        """Weights are normal with variance 1/fan-in, and biases 0.3 × normal."""
        rng = np.random.default_rng(0)
        return [
            (rng.normal(size=(m, n)) / np.sqrt(m), 0.3 * rng.normal(size=n))
            for m, n in pairwise(self.sizes)
        ]

    def centers(self, count):
        return 0.3 * np.random.default_rng(1).normal(size=(count, self.sizes[0]))

    def network(self, activations):
        """The forward function, given a library's activations by name."""
        *hidden, (last_weights, last_bias) = self.layers()

        def forward(x):
            for weights, bias in hidden:
                x = activations[self.activation](x @ weights + bias)
            return x @ last_weights + last_bias

        return forward

    def model(self):
        import polycast as pc
        from polycast.tracing.activations import silu
        from polycast.tracing.tensor import apply_function

        named = {
            name: lambda x, name=name: apply_function(x, name) for name in ("sigmoid", "softplus")
        }
        forward = self.network({"tanh": np.tanh, "sin": np.sin, "silu": silu, **named})
        return pc.load_model(forward, example=np.zeros(self.sizes[0]))


STANDARD = [
    Case("small", (4, 20, 20, 20, 1), 5),
    Case("guidance", (7, 128, 128, 128, 3), 6),
    Case("quadrotor", (12, 64, 64, 64, 3), 4),
    Case("high order", (3, 64, 64, 64, 1), 12),
    Case("shallow", (10, 256, 4), 5),
    Case("wide 3", (30, 256, 256, 256, 1), 3),
    Case("wide 4", (20, 256, 256, 256, 1), 4),
    Case("Hessian", (100, 512, 512, 512, 1), 2),
]


def draw_cases(seed, count=8):
    """Cases with random shapes, activations and orders, of 50 to 12,000 terms."""
    from math import comb

    rng, cases = np.random.default_rng(seed), []
    while len(cases) < count:
        inputs, order = round(2 ** rng.uniform(1, 6.5)), int(rng.integers(2, 10))
        hidden = [round(2 ** rng.uniform(4, 8.5)) for _ in range(rng.integers(1, 6))]
        activation = str(rng.choice(["tanh", "sigmoid", "softplus", "sin", "silu"]))
        sizes = (inputs, *hidden, int(rng.choice([1, 1, 2, 3, 6])))
        if 50 <= comb(inputs + order, order) <= 12_000:
            cases.append(Case(f"drawn {len(cases) + 1}", sizes, order, activation))
    return cases

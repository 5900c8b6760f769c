"""Approximate gradients of a graph by a reverse pass. They only steer a search."""

import numpy as np

from polycast.base.arrays import Floats
from polycast.graph.evaluate import evaluate_node
from polycast.graph.nodes import Elementwise, Graph, Linear, Product, Select


class Tape:
    """The values of every node of `graph` at (points, inputs)."""

    def __init__(self, graph: Graph, points: Floats) -> None:
        self.graph, self.values = graph, [points]
        for node in graph.nodes[1:]:
            self.values.append(evaluate_node(node, self.values, len(points)))

    def compute_gradients(self, seeds: Floats) -> Floats:
        """Return the gradient of seeds · outputs at each point."""
        nodes, values = self.graph.nodes, self.values
        adjoints = [np.zeros_like(value) for value in values[:-1]] + [seeds]
        for index in range(len(nodes) - 1, 0, -1):
            adjoint = adjoints[index]
            match node := nodes[index]:
                case Linear():
                    for source, term in node.terms:
                        term.transpose().add_to(adjoints[source], adjoint)
                case Elementwise():  # a forward difference serves for every function record
                    step = 1e-7 * np.abs(values[node.source]) + 1e-12
                    rise = node.function.value(values[node.source] + step) - values[index]
                    adjoints[node.source] += adjoint * rise / step
                case Product():
                    adjoints[node.left] += adjoint * values[node.right]
                    adjoints[node.right] += adjoint * values[node.left]
                case Select():
                    keys = values[node.keys].reshape(len(adjoint), node.size, node.group)
                    is_winner = keys.argmax(axis=2)[..., None] == np.arange(node.group)
                    adjoints[node.values] += (is_winner * adjoint[..., None]).reshape(len(keys), -1)
        return np.where(np.isfinite(adjoints[0]), adjoints[0], 0.0)

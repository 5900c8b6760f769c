"""Graphs of partial derivatives, Jacobians and Laplacians."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polycast.base.arrays import Floats
from polycast.graph.nodes import Elementwise, Graph, Input, Product, Select
from polycast.tracing.builder import check_size
from polycast.tracing.derivatives.linearization import KINK_LABEL, Linearization, make_jump_error
from polycast.tracing.derivatives.rules import SOFTPLUS_THRESHOLD_LABEL
from polycast.tracing.derivatives.tangents import Tangent, scale_tangent, sum_tangents
from polycast.tracing.tensor import (
    Tensor,
    apply_function,
    create_input_tensors,
    finish_graph,
    sum_weighted,
)

JUMP_LABEL = "the jump of "  # starts the label of a pole that `build_guarded_jacobian` adds


def differentiate_graph(graph: Graph, variables: Sequence[int]) -> Graph:
    """Return the derivative in each of `variables` in turn. At a kink it is that from the right."""
    remaining = list(variables)
    while remaining:
        variable = remaining.pop(0)
        if variable in remaining:  # f'' u'^2 has a square, which bounds better than a product
            remaining.remove(variable)
            graph = build_laplacian_graph(graph, [variable])
        else:
            (x,) = create_input_tensors([(graph.n_inputs,)])
            direction = _build_seeds(graph, [variable])[0]
            linearization = Linearization(graph, x, [variable], direction)
            derivative = _as_tensor(linearization.directional[-1], x, (1, graph.n_outputs))
            graph = _finish_graph(linearization, derivative)
    return graph


def build_jacobian_graph(graph: Graph, variables: Sequence[int]) -> Graph:
    """Return the (outputs, variables) Jacobian. At a kink it is that of one adjacent region."""
    (x,) = create_input_tensors([(graph.n_inputs,)])
    # No kink of a model is parallel to a pseudo-random direction, except by chance.
    direction = np.zeros(graph.n_inputs)
    direction[list(variables)] = np.random.default_rng(0).uniform(1, 2, len(variables))
    linearization = Linearization(graph, x, variables, direction)
    return _finish_graph(linearization, _compute_jacobian(linearization, variables))


def build_guarded_jacobian(graph: Graph, variables: Sequence[int]) -> Graph:
    """Return a graph for bounds: the Jacobian, right almost everywhere, and then the guards.

    The guards are the outputs of `graph` and a pole at each jump. Where they are all finite on a
    box, `graph` is defined and continuous on it.
    """
    (x,) = create_input_tensors([(graph.n_inputs,)])
    linearization, poles = linearize_with_poles(graph, x, variables)
    outputs = _compute_jacobian(linearization, variables), linearization.values[-1], *poles
    indices = np.concatenate([output.indices.ravel() for output in outputs])
    return x.builder.finish(indices, merge_duplicates=True)


def linearize_with_poles(
    graph: Graph, x: Tensor, variables: Sequence[int]
) -> tuple[Linearization, list[Tensor]]:
    """Return the chain rule that holds almost everywhere, and values that are infinite at jumps."""
    poles: list[Tensor] = []

    def add_pole(operation: str, offsets: Tensor) -> None:
        with x.builder.use_label(JUMP_LABEL + operation):
            poles.append(apply_function(offsets, "reciprocal"))

    return Linearization(graph, x, variables, on_jump=add_pole), poles


def _compute_jacobian(linearization: Linearization, variables: Sequence[int]) -> Tensor:
    """Return the (outputs, variables) Jacobian, by the cheaper of forward and reverse mode."""
    graph, x = linearization.graph, linearization.values[0]
    if graph.n_outputs < len(variables):
        check_size(graph.n_outputs * graph.n_inputs)
        gradients = linearization.pull_back(np.eye(graph.n_outputs))
        return _as_tensor(gradients, x, (graph.n_outputs, graph.n_inputs))[:, list(variables)]
    tangents = linearization.push_forward(_build_seeds(graph, variables))
    transposed: Tensor = _as_tensor(tangents[-1], x, (len(variables), graph.n_outputs)).T
    return transposed


def build_laplacian_graph(graph: Graph, variables: Sequence[int]) -> Graph:
    """Return each output's sum of second derivatives in `variables`.

    Each node carries its gradient and its Laplacian, and no Hessian:
    Δf(u) = f'(u) Δu + f''(u) |∇u|², and Δ(ab) = a Δb + b Δa + 2 ∇a·∇b.
    """
    (x,) = create_input_tensors([(graph.n_inputs,)])
    linearization = Linearization(graph, x, variables)
    gradients = linearization.push_forward(_build_seeds(graph, variables))
    laplacians: list[Tangent] = [None]
    for position, node in enumerate(graph.nodes[1:], 1):
        parts = [linearization.push_node(position, laplacians)]
        if linearization.terms[position]:
            if isinstance(node, Elementwise):
                curvature = _compute_curvature(node, linearization.values[node.source])
                parts.append(_contract(gradients[node.source], gradients[node.source], curvature))
            elif isinstance(node, Product):
                parts.append(_contract(gradients[node.left], gradients[node.right], x.lift(2.0)))
            elif isinstance(node, Select) and not node.free:
                is_switching = linearization.is_varying[node.keys].any()
                if is_switching and node.label != SOFTPLUS_THRESHOLD_LABEL:
                    raise make_jump_error(KINK_LABEL + node.title)
        laplacians.append(sum_tangents(x.builder, [(part, None) for part in parts], node.size))
    return _finish_graph(linearization, _as_tensor(laplacians[-1], x, (1, graph.n_outputs)))


def _finish_graph(linearization: Linearization, output: Tensor) -> Graph:
    for guard in linearization.guards:  # the derivative is undefined wherever the model is
        output = output + 0.0 * guard.sum()
    return output.builder.finish(output.indices.ravel(), merge_duplicates=True)


def _compute_curvature(node: Elementwise, u: Tensor) -> Tensor:
    """Return f''(u), by transforming a graph of the function alone twice."""
    graph = Graph((Input(node.size), replace(node, source=0)))
    for _ in range(2):
        (v,) = create_input_tensors([(node.size,)])
        slope = Linearization(graph, v, range(node.size), np.ones(node.size)).directional[-1]
        graph = finish_graph(v.builder, [_as_tensor(slope, v, (1, node.size))])
    return u.apply_graph(graph)


def _contract(left: Tangent, right: Tangent, factor: Tensor) -> Tangent:
    """Return factor · Σ left · right over the directions, as a tangent with one direction."""
    if left is None or right is None:
        return None
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):  # their product would round
        return sum_weighted((factor * left).T, right.T)[None]
    return scale_tangent(np.sum(left * right, axis=0, keepdims=True), factor)


def _build_seeds(graph: Graph, variables: Sequence[int]) -> Floats:
    check_size(len(variables) * graph.n_inputs)
    return np.equal.outer(variables, np.arange(graph.n_inputs)).astype(np.float64)


def _as_tensor(tangent: Tangent, x: Tensor, shape: tuple[int, int]) -> Tensor:
    return x.lift(np.zeros(shape) if tangent is None else tangent)

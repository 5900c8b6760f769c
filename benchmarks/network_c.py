"""A network as plain C, the peer of the exported code."""

import numpy as np

from polycast.graph.maps import Dense, Diagonal
from polycast.graph.nodes import Elementwise, Linear

ACTIVATIONS = {
    "relu": "{v} > 0 ? {v} : 0",
    "tanh": "tanh{suffix}({v})",
    "sigmoid": "1 / (1 + exp{suffix}(-{v}))",
}


def emit_network_c(model, real="float"):
    """Return `int f_eval(x, y)`. The loops are in the order that lets a compiler vectorise them."""
    nodes, suffix = model.graph.nodes, "f" * (real == "float")
    lines = ["#include <math.h>", f"int f_eval(const {real} *h0, {real} *y) {{"]

    def declare(values):
        numbers = ", ".join(f"{value:.17e}{suffix}" for value in np.ravel(values))
        lines.append(f"static const {real} c{len(lines)}[] = {{{numbers}}};")
        return f"c{len(lines) - 1}"

    for k, node in enumerate(nodes[1:], 1):
        loop, target = f"for (int j = 0; j < {node.size}; ++j)", f"h{k}[j]"
        lines.append(f"{real} h{k}[{node.size}];")
        if isinstance(node, Elementwise):
            formula = ACTIVATIONS[node.function.name].format(v=f"h{node.source}[j]", suffix=suffix)
            lines.append(f"{loop} {target} = {formula};")
            continue
        assert isinstance(node, Linear), node
        bias = "0" if node.bias is None else f"{declare(node.bias)}[j]"
        lines.append(f"{loop} {target} = {bias};")
        for source, linear_map in node.terms:
            weights, size = declare(linear_map.weights), nodes[source].size
            if isinstance(linear_map, Diagonal):
                lines.append(f"{loop} {target} += {weights}[j] * h{source}[j];")
            else:
                assert isinstance(linear_map, Dense) and linear_map.repeat == 1, linear_map
                product = f"{weights}[i * {node.size} + j] * h{source}[i]"
                lines.append(f"for (int i = 0; i < {size}; ++i) {loop} {target} += {product};")
    return "\n".join([*lines, f"{loop} y[j] = {target};", "return 0; }"])

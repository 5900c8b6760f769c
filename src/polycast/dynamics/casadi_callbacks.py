"""A graph, applied to many points, as a CasADi function that polycast's own kernels differentiate.

Every function here maps flat vectors that hold one point after another, so each derivative is
block diagonal. CasADi builds the Hessian of a Lagrangian as the Jacobian of the reverse derivative
Jᵀλ, so that is the only second derivative that is provided.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import SingularityError, import_extra
from polycast.expansion.plan import get_expansion_plan
from polycast.graph.nodes import Graph
from polycast.polynomial.term_set import DenseTermSet

casadi = import_extra("casadi", "casadi")


class _Callback(casadi.Callback):  # type: ignore[misc, name-defined]
    """`compute` maps the inputs' non-zeros to the outputs'. `blocks` is each Jacobian's pattern."""

    def __init__(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        compute: Callable[..., Sequence[Floats]],
        jacobian: _Callback | None = None,
        reverse: _Callback | None = None,
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.compute = inputs, outputs, compute
        self.jacobian_callback, self.reverse_callback = jacobian, reverse
        self.construct("polycast", {})

    def get_n_in(self) -> int:
        return len(self.inputs)

    def get_n_out(self) -> int:
        return len(self.outputs)

    def get_sparsity_in(self, index: int) -> Any:
        return self.inputs[index]

    def get_sparsity_out(self, index: int) -> Any:
        return self.outputs[index]

    def has_eval_buffer(self) -> bool:
        return True

    def eval_buffer(self, arguments: Sequence[Any], results: Sequence[Any]) -> int:
        inputs = [
            np.frombuffer(buffer) if buffer else np.zeros(pattern.nnz())
            for buffer, pattern in zip(arguments, self.inputs, strict=True)
        ]
        for buffer, values in zip(results, self.compute(*inputs), strict=True):
            if buffer:
                np.frombuffer(buffer)[:] = values.ravel()
        return 0

    def has_jac_sparsity(self, output: int, index: int) -> bool:
        return self.jacobian_callback is not None

    def get_jac_sparsity(self, output: int, index: int, is_symmetric: bool) -> Any:
        return self.jacobian_callback and self.jacobian_callback.outputs[index]

    def has_jacobian(self) -> bool:
        return self.jacobian_callback is not None

    def get_jacobian(self, name: str, *names_and_options: Any) -> Any:
        return _rename_function(self.jacobian_callback, name, *names_and_options)

    def has_reverse(self, direction_count: int) -> bool:
        return self.reverse_callback is not None and direction_count == 1

    def get_reverse(self, direction_count: int, name: str, *names_and_options: Any) -> Any:
        return _rename_function(self.reverse_callback, name, *names_and_options)


def _rename_function(function: Any, name: str, inputs: Any, outputs: Any, options: Any) -> Any:
    symbols = function.mx_in()
    return casadi.Function(name, symbols, function.call(symbols), inputs, outputs, options)


def build_casadi_function(graph: Graph, point_count: int) -> Any:
    """The function of `point_count` points. The caller must keep it alive while CasADi uses it."""
    n, m = graph.n_inputs, graph.n_outputs
    rows, columns = DenseTermSet(tuple(range(n)), 2).list_factors()[n + 1 :].T
    latest: dict[int, tuple[bytes, Floats]] = {}  # by order: a solver asks twice at one point

    def expand(x: Floats, order: int) -> Floats:
        if latest.get(order, (None,))[0] != x.tobytes():
            plan = get_expansion_plan(graph, order)
            try:
                coefficients = plan.expand(x.reshape(point_count, n).copy())[0]
            except SingularityError:  # the solver then shortens its step
                coefficients = np.full((point_count, *plan.shape), np.nan)
            latest[order] = x.tobytes(), coefficients
        return latest[order][1]

    def compute_hessians(x: Floats, _: Floats, weights: Floats, __: Floats) -> list[Floats]:
        hessians, coefficients = np.zeros((point_count, n, n)), expand(x, 2)
        hessians[:, rows, columns] = np.matvec(coefficients[:, n + 1 :], weights.reshape(-1, m))
        gradients = coefficients[:, 1 : n + 1].swapaxes(1, 2)
        return [hessians + hessians.swapaxes(1, 2), np.empty(0), gradients]

    def build_blocks(row_count: int, column_count: int) -> Any:
        return casadi.diagcat(*[casadi.Sparsity.dense(row_count, column_count)] * point_count)

    x, y = (casadi.Sparsity.dense(size * point_count) for size in (n, m))
    patterns = [build_blocks(n, n), casadi.Sparsity(x.nnz(), y.nnz()), build_blocks(n, m)]
    reverse = _Callback(
        [x, y, y],
        [x],
        lambda x, _, weights: [np.matvec(expand(x, 1)[:, 1:], weights.reshape(-1, m))],
        _Callback([x, y, y, x], patterns, compute_hessians),
    )
    jacobian = _Callback([x, y], [build_blocks(m, n)], lambda x, _: [expand(x, 1)[:, 1:]])
    return _Callback([x], [y], lambda x: [expand(x, 0)], jacobian, reverse)

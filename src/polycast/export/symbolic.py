"""A result as an expression graph: polycast's own, CasADi's or Pyomo's."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from polycast.base.errors import InputError, import_extra
from polycast.export.comments import validate_identifier
from polycast.export.programs import MAX_SOURCE_VALUES, SOLVER_SLACK, build_vector_code
from polycast.graph.model import Model
from polycast.ir.lowering import adopt_data_box
from polycast.ir.vector_code import NUMPY_OPERATORS
from polycast.polynomial.representation import Representation
from polycast.tracing.tensor import create_input_tensors, finish_graph

if TYPE_CHECKING:
    from casadi import Function
    from pyomo.core.base.var import VarData
    from pyomo.core.expr.numvalue import NumericValue

MAX_PYOMO_VALUES = 200_000


def to_model(p: Representation, extrapolate: bool) -> Model:
    code = build_vector_code(p, False, p.coefficients.size, None if extrapolate else SOLVER_SLACK)
    (x,) = create_input_tensors([(p.n_inputs,)])
    y, outside = code.run(NUMPY_OPERATORS, x, code.constants)
    if outside is not None:
        with x.builder.use_label("the test that the point lies in the polynomial's box"):
            y = y + 0.0 * np.log(1.0 - outside)
    graph = finish_graph(x.builder, [y])
    return Model(graph, input_names=p.input_names, output_names=p.output_names)


def to_casadi(p: Representation, name: str, extrapolate: bool) -> Function:
    casadi = import_extra("casadi", "casadi")
    if not casadi.Function.check_name(validate_identifier(name)):
        raise InputError(f"CasADi does not take name={name!r}. Choose another.")
    code = build_vector_code(p, False, MAX_SOURCE_VALUES, None if extrapolate else SOLVER_SLACK)
    operators: dict[str, Callable[..., object]] = {
        "add": casadi.plus,
        "subtract": casadi.minus,
        "multiply": casadi.times,
        "minimum": casadi.fmin,
        "maximum": casadi.fmax,
        "greater": casadi.gt,
        "greater_equal": casadi.ge,
        "matmul": lambda value, matrix: casadi.densify(
            casadi.mtimes(casadi.sparsify(casadi.DM(matrix.T)), value)
        ),
        "columns": lambda value, indices: value[indices.tolist(), 0],
        "concatenate": casadi.vertcat,
    }
    x = casadi.SX.sym("x", p.n_inputs)
    y, outside = code.run(operators, x, code.constants)
    if outside is not None:
        y = y + casadi.if_else(outside, np.nan, 0)
    function: Function = casadi.Function(name, [x], [y], ["x"], ["y"])
    return function


def to_pyomo(
    p: Representation, variables: Iterable[VarData], extrapolate: bool
) -> list[NumericValue]:
    p = adopt_data_box(p)
    p.reject_stages("to_pyomo", allowed=["rotation"])
    if p.n_pieces > 1:
        raise InputError(
            f"to_pyomo needs one polynomial, but this has {p.n_pieces} pieces, and Pyomo's "
            "nonlinear solvers take no branch. Approximate with max_pieces=1, or use to_casadi."
        )
    entries = list(variables.values() if hasattr(variables, "values") else variables)
    is_variable = [getattr(entry, "is_variable_type", bool)() for entry in entries]
    if len(entries) != p.n_inputs or not all(is_variable):
        raise InputError(f"variables must be {p.n_inputs} Pyomo variables, one per input.")
    code = build_vector_code(p, False, MAX_PYOMO_VALUES, slack=None)
    if p.box is not None and not extrapolate:
        for entry, lower, upper in zip(
            entries, p.box.lower.tolist(), p.box.upper.tolist(), strict=True
        ):
            entry.setlb(lower if entry.lb is None else max(entry.lb, lower))
            entry.setub(upper if entry.ub is None else min(entry.ub, upper))
    x = np.fromiter(entries, object)
    return list(code.run(NUMPY_OPERATORS, x, code.constants)[0])

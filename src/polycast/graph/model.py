"""A loaded model: a graph with names."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats, as_names, as_points
from polycast.base.symbolic import Symbolic, stack_symbolic
from polycast.graph.cost import Cost, estimate_graph_cost
from polycast.graph.digest import compute_digest
from polycast.graph.evaluate import evaluate_graph
from polycast.graph.nodes import Graph


class Port(NamedTuple):
    """One input or output tensor of the source model."""

    name: str
    shape: tuple[int, ...]


class Model:
    """A loaded model: a function from flat float64 vectors to flat float64 vectors.

    `load_model` creates one. Load once and pass the `Model`, so that later calls reuse its plans.

    Attributes
    ----------
    n_inputs, n_outputs : int
        The lengths of the two vectors.
    input_names, output_names : tuple of str
        A name for each of their entries.
    inputs, outputs : tuple of (name, shape)
        The source's tensors, which are flattened in C order and joined.
    n_states : int
        In one step of a recurrent model, how many of the first inputs and outputs are its state.
    initial_state : ndarray
        The state that the source starts from; NaN where that is not a stored constant.
    limits : ndarray or None
        The (2, inputs) range to which the source clips its inputs, as a .nnet file does.
    name : str
        The source's file, function or class name.
    input_dtype : dtype
        The narrowest float type of the source's inputs.
    epsilon : float
        The machine epsilon of the source's arithmetic.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> model = pc.load_model(lambda x: x[0] * x[1], example=np.zeros(2))
    >>> model([2.0, 3.0])
    array([6.])
    """

    name = ""
    input_dtype: np.dtype[np.floating] = np.dtype(np.float64)
    epsilon = 2.0**-52
    source: object = None  # what `importers.check_source` compares the graph with

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Port] | None = None,
        outputs: Sequence[Port] | None = None,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        initial_state: Floats | None = None,
        limits: Floats | None = None,
    ) -> None:
        self.graph, self.limits = graph, limits
        self.n_inputs, self.n_outputs = graph.n_inputs, graph.n_outputs
        self.initial_state = np.zeros(0) if initial_state is None else initial_state
        self.inputs = tuple(inputs or [Port("x", (self.n_inputs,))])
        self.outputs = tuple(outputs or [Port("y", (self.n_outputs,))])
        self.input_names = as_names(input_names, self.n_inputs, "x")
        self.output_names = as_names(output_names, self.n_outputs, "y")

    @property
    def n_states(self) -> int:
        return len(self.initial_state)

    @cached_property
    def digest(self) -> str:
        """The hexadecimal SHA-256 of the model's operations and weights."""
        return compute_digest(self.graph)

    def estimate_cost(self, precision: str = "float") -> Cost:
        """Count the weights and the operations of one evaluation, to compare with a result's.

        Parameters
        ----------
        precision : {"float", "double", "int32"}
            The type of each weight.

        Returns
        -------
        Cost
            With `byte_count` and `operation_count`. An activation counts as one operation.

        Examples
        --------
        >>> import numpy as np
        >>> import polycast as pc
        >>> weights = np.array([[1.5, 2.0], [3.0, 4.0]])
        >>> pc.load_model(lambda x: np.tanh(x @ weights), example=np.zeros(2)).estimate_cost()
        Cost(byte_count=16, operation_count=10)
        """
        return estimate_graph_cost(self.graph, precision)

    @overload
    def __call__[T: Symbolic](self, points: T) -> T: ...
    @overload
    def __call__(self, points: ArrayLike) -> Floats: ...
    def __call__(self, points: ArrayLike | Symbolic) -> Any:
        """Evaluate (n, inputs) points as (n, outputs), or one point as (outputs,).

        Called inside a NumPy function that is being loaded, the model becomes part of it.
        """
        if isinstance(tensor := stack_symbolic(points), Symbolic):
            return tensor.apply_graph(self.graph, self)
        array, is_single = as_points(points, self.input_names)
        values = evaluate_graph(self.graph, array)
        return values[0] if is_single else values

    def __repr__(self) -> str:
        return f"Model({self.n_inputs} inputs, {self.n_outputs} outputs)"

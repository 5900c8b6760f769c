"""One-step mode: the state of each recurrent layer becomes an input and an output."""

import math

import numpy as np

from polycast.base.arrays import Indices
from polycast.base.errors import InputError
from polycast.graph.nodes import Node
from polycast.tracing.builder import Builder
from polycast.tracing.tensor import Operand, Tensor, get_indices, lift_value

ONE_STEP_REMEDY = (
    "Give an example (--shape) whose time axis has length 1, or export the model with one. If "
    "other layers need the whole sequence, as padding, a convolution or a flatten along time "
    "does, leave out step= or --step."
)


class RecordingBuilder(Builder):
    """A graph that notes where its nodes come from, and how its recurrent layers are run."""

    def __init__(self, n_inputs: int) -> None:
        self.labels: list[str] = []
        self.runs: list[tuple[int, int]] = []  # each recurrent layer's steps and batch size
        super().__init__(n_inputs)

    def append(self, node: Node) -> int:
        self.labels.append(self.label)
        return super().append(node)


class SteppingBuilder(RecordingBuilder):
    """A graph whose first `n_states` inputs are handed out to recurrent layers, in turn.

    The size of the state is known only once the model has run, so a first run with no room for it
    (`n_states` = 0) measures it.
    """

    def __init__(self, n_states: int, n_others: int) -> None:
        super().__init__(n_states + n_others)
        self.n_states, self.n_taken = n_states, 0
        self.replaced: list[Indices] = []  # the initial states that the model itself gave
        self.next_states: list[Operand] = []

    def take_state(self, initial: Operand) -> Tensor:
        """The inputs that stand in for `initial`."""
        shape, start = np.shape(initial), self.n_taken
        self.n_taken += math.prod(shape)
        self.replaced.append(get_indices(initial, self).ravel())
        if self.n_taken > self.n_states:
            self._require_own_start(self.replaced[-1])
            return lift_value(initial, self)
        return Tensor(self, np.arange(start, self.n_taken).reshape(shape))

    def _require_own_start(self, initial: Indices) -> None:
        """A decoder, or a cell called in a loop, starts where another run ended."""
        states = {node for state in self.next_states for node in self.find_nodes(state.indices)}
        if not self.find_dependents(states).isdisjoint(self.find_nodes(initial)):
            raise InputError(
                f"{self.label} starts from the result of an earlier step or layer, so the model "
                f"is more than one step. {ONE_STEP_REMEDY}"
            )

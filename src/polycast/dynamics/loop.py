"""A plant with its controller, as the user states them and as the proof engine takes them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats, as_floats, as_names, as_points, format_list
from polycast.base.errors import InputError
from polycast.base.names import has_default_names, match_names
from polycast.dynamics.systems import (
    as_finite_number,
    check_sizes,
    count_required_arguments,
    match_controller_ports,
)
from polycast.enclosure.loops import LoopSystem
from polycast.graph.model import Model
from polycast.graph.nodes import Graph
from polycast.importers import ModelSource, load_model_at
from polycast.polynomial.box import Box, BoxLike, as_box
from polycast.tracing.tensor import create_input_tensors, finish_graph


@dataclass(frozen=True, eq=False)
class ClosedLoop:
    """A plant and the controller that drives it, for `reach`, `verify_loop` and the like.

    Parameters
    ----------
    plant
        dx/dt as `plant(x, u)`, or any other model from the state and then the controls.
    controller
        Any model from the state to the controls, or None for a plant with no controls. If both
        have names, it may read the states in any order, or only some of them.
    period
        The controller reads the state once a period, and its output is held. With None it acts
        continuously.
    disturbance
        A box in which an unknown input w varies freely with time. A plant that takes it as a
        last argument, as in `plant(x, u, w)`, receives it. For any other plant the box has one
        entry per state, and w is added to the plant's output.
    control_error
        The largest distance of the applied controls from the controller's output: one number,
        or one per control. The error may change at every control instant.
    continuous
        False if the plant returns the next state in place of dx/dt. A step then lasts one
        period, or one unit of time if `period` is None.
    names
        The names of the states. By default they are the plant's, or else the controller's.

    Raises
    ------
    InputError
        If `period` is not positive or `control_error` is negative. Sizes and names are checked
        when the loop is used.

    Examples
    --------
    >>> import polycast as pc
    >>> loop = pc.dynamics.ClosedLoop(lambda x, u: x + u, lambda x: -2 * x, period=0.1)
    >>> tube = pc.dynamics.reach(loop, pc.Box([1], [2]), time=3)
    >>> bool(tube.upper[-1, 0] < 0.1)
    True
    """

    plant: ModelSource
    controller: ModelSource | None = None
    period: float | None = None
    _: KW_ONLY
    disturbance: BoxLike | None = None
    control_error: ArrayLike | None = None
    continuous: bool = True
    names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.period is not None and not as_finite_number(self.period, "period") > 0:
            raise InputError(
                f"period must be positive; got {self.period}. "
                "Use period=None for a controller that acts continuously."
            )
        if not isinstance(self.continuous, bool | np.bool_):
            raise InputError(f"continuous must be True or False; got {self.continuous!r:.60}.")


@dataclass(frozen=True, eq=False)
class LoadedLoop:
    """A loop's models, and `system`: their graphs, connected in the order of the plant's inputs."""

    plant: Model
    controller: Model | None
    system: LoopSystem
    state_names: tuple[str, ...]
    initial_box: Box
    state_indices: list[int]  # the state for each input of the controller
    control_indices: list[int]  # the controller's output for each control of the plant

    def with_controller(self, controller: Model, added_error: Floats) -> Self:
        """The loop with another controller that has the same inputs and outputs."""
        graph = _connect_controller(
            controller, self.system.state_count, self.state_indices, self.control_indices
        )
        error = added_error[self.control_indices]
        if self.system.control_error is not None:
            error = np.nextafter(error + self.system.control_error, np.inf)
        system = replace(
            self.system, controller=graph, control_error=error if error.any() else None
        )
        return replace(self, controller=controller, system=system)


def load_loop(loop: ClosedLoop, initial_box: BoxLike) -> LoadedLoop:
    """Load the models of `loop` for states of the size of `initial_box`, and match their names."""
    if not isinstance(loop, ClosedLoop):
        raise InputError(
            f"loop must be a ClosedLoop; got a {type(loop).__name__}. "
            "Use pc.dynamics.ClosedLoop(plant, controller, period=...)."
        )
    state = as_box(initial_box).center
    n = len(state)
    controller = None if loop.controller is None else load_model_at(loop.controller, state)
    m = 0 if controller is None else controller.n_outputs
    disturbance = None if loop.disturbance is None else as_box(loop.disturbance)
    plant, is_additive = _load_plant(loop.plant, state, m, disturbance)
    names = _choose_state_names(loop.names, plant.input_names[:n], controller)
    graph = control_error = None
    state_indices: list[int] = []
    control_indices: list[int] = []
    if controller is not None:
        state_indices, control_indices = match_controller_ports(controller, plant, names, n)
        graph = _connect_controller(controller, n, state_indices, control_indices)
    if loop.control_error is not None:
        control_error = read_control_limits(loop.control_error, controller, "control_error")
        if not np.isfinite(control_error).all():
            raise InputError(f"control_error must be finite; got {loop.control_error!r:.60}.")
        control_error = control_error[control_indices] if control_error.any() else None
    if disturbance is not None:
        disturbance = as_box(disturbance, names if is_additive else plant.input_names[n + m :])
    system = LoopSystem(
        plant=_add_disturbance(plant) if is_additive else plant.graph,
        state_count=n,
        controller=graph,
        period=None if loop.period is None else float(loop.period),
        continuous=bool(loop.continuous),
        disturbance=None
        if disturbance is None
        else np.stack([disturbance.lower, disturbance.upper]),
        control_error=control_error,
    )
    box = as_box(initial_box, names)
    return LoadedLoop(plant, controller, system, names, box, state_indices, control_indices)


def read_control_limits(values: ArrayLike, controller: Model | None, parameter: str) -> Floats:
    """One non-negative number for each of the controller's outputs."""
    if controller is None:
        raise InputError(f"{parameter} needs a controller, but the loop has none.")
    names = controller.output_names
    if isinstance(values, dict | list | tuple) or np.ndim(values):
        limits = as_points(values, names, parameter)[0].ravel()
    else:
        limits = np.full(len(names), as_floats(values, parameter))
    if len(limits) != len(names) or not (limits >= 0).all():
        raise InputError(
            f"{parameter} must be a number >= 0, or one for each of {format_list(names)}; "
            f"got {values!r:.60}."
        )
    return limits


def _load_plant(
    source: ModelSource, state: Floats, control_count: int, disturbance: Box | None
) -> tuple[Model, bool]:
    """The plant, and whether the disturbance is added to its output and not one of its inputs."""
    n, arguments = len(state), [state] + [np.zeros(control_count)] * bool(control_count)
    argument_count = count_required_arguments(source)
    if disturbance is not None and (
        argument_count > len(arguments) or (argument_count <= 1 and len(disturbance) != n)
    ):
        arguments.append(disturbance.center)
    if argument_count > len(arguments):
        raise InputError(
            f"The plant takes {argument_count} arguments, but the loop provides {len(arguments)}: "
            "the state, the controls if there is a controller, and the disturbance if there is one."
        )
    plant = load_model_at(source, *(arguments if argument_count > 1 else [np.hstack(arguments)]))
    is_additive = disturbance is not None and plant.n_inputs == n + control_count
    if disturbance is not None and is_additive and len(disturbance) != n:
        raise InputError(
            f"disturbance has {len(disturbance)} entries, but the plant does not take it, so it "
            f"needs one for each of the {n} states. Or write the plant as plant(x, u, w)."
        )
    is_input = disturbance is not None and not is_additive
    check_sizes(plant, n, control_count + (len(disturbance or ()) if is_input else 0))
    return plant, is_additive


def _choose_state_names(
    provided: Sequence[str] | None, plant_names: tuple[str, ...], controller: Model | None
) -> tuple[str, ...]:
    n = len(plant_names)
    if provided is not None:
        names = as_names(provided, n, "x")
        if match_names(names, plant_names, "names") != list(range(n)):
            raise InputError(f"names must be in the plant's order: {format_list(plant_names)}.")
        return names
    if has_default_names(plant_names) and controller is not None and controller.n_inputs == n:
        return controller.input_names
    return plant_names


def _connect_controller(
    controller: Model, state_count: int, state_indices: list[int], control_indices: list[int]
) -> Graph:
    """The graph from the whole state to the controls, both in the plant's order."""
    if state_indices == list(range(state_count)) and control_indices == sorted(control_indices):
        return controller.graph
    (state,) = create_input_tensors([(state_count,)])
    return finish_graph(state.builder, [controller(state[state_indices])[control_indices]])


def _add_disturbance(plant: Model) -> Graph:
    inputs, disturbance = create_input_tensors([(plant.n_inputs,), (plant.n_outputs,)])
    return finish_graph(inputs.builder, [plant(inputs) + disturbance])

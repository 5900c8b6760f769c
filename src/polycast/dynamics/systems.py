"""A system is a map from [state; controls] to the next state, or to the state's rate of change."""

import inspect
from annotationlib import Format
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.piecewise import Piecewise
from polycast.api.polynomial import Polynomial
from polycast.base.arrays import Floats, as_count, as_floats, as_points, require_finite
from polycast.base.errors import InputError, ModelError, format_list
from polycast.base.names import find_name, has_default_names, match_names
from polycast.graph.model import Model
from polycast.importers import ModelSource, load_model, load_model_at
from polycast.importers.inputs import MAX_ENTRIES
from polycast.polynomial.domain import DATA_MARGIN

type System = Polynomial | Piecewise | Model
SYSTEM_TYPES = (Polynomial, Piecewise, Model)


def load_system(source: ModelSource, state: ArrayLike = (), controls: ArrayLike = ()) -> System:
    """A polynomial as it is, and anything else as a model.

    The sample state and controls serve a source that does not state its size. A function or a
    PyTorch module may take the state and the controls as two arguments, or joined in one.
    """
    if isinstance(source, SYSTEM_TYPES):
        return source
    if count_required_arguments(source) != 2:
        return load_model_at(source, np.append(state, controls))
    if not np.size(controls):
        raise InputError("The function takes a state and controls, but no controls were provided.")
    return load_model_at(source, np.ravel(state), np.ravel(controls))


def load_at(
    source: ModelSource, state: ArrayLike, controls: ArrayLike | None
) -> tuple[System, Floats]:
    """The system, and its inputs at one state with these controls."""
    x = as_floats(state, "The state")
    u = as_floats(() if controls is None else controls, "controls").ravel()
    require_finite(x, "The state")
    require_finite(u, "controls")
    system = load_system(source, x, u)
    x = np.full(system.n_outputs, x) if x.ndim == 0 else x.ravel()
    check_sizes(system, x.size, u.size)
    if np.ndim(state):  # a labelled state is matched by name
        x = as_points(state, system.input_names[: x.size], "The state")[0][0]
    if u.size:
        u = as_points(controls, system.input_names[x.size :], "controls")[0].ravel()
    return system, np.concatenate([x, u])


def as_finite_number(value: object, parameter: str) -> float:
    number = as_floats(value, parameter)
    if number.ndim or not np.isfinite(number):
        raise InputError(f"{parameter} must be one finite number; got {value!r:.60}.")
    return float(number)


def count_required_arguments(source: ModelSource) -> int:
    """The positional parameters without a default of a function or a module; 0 for a file."""
    function = getattr(source, "forward", source)
    if not callable(function):
        return 0
    try:
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    except TypeError, ValueError:
        return 0
    return sum(
        p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.default is p.empty
        for p in signature.parameters.values()
    )


def evaluate_system(system: System, inputs: Floats) -> Floats:
    """The system's outputs, for a caller that checks a polynomial's region itself."""
    outputs: Floats = system(inputs) if isinstance(system, Model) else system(inputs, True)
    return outputs


def get_input_limits(system: System, extrapolate: bool = False) -> Floats:
    """(2, inputs): the box of a piecewise polynomial, the range in which a fit has a meaning, or
    else infinite limits."""
    if not (extrapolate or isinstance(system, Model) or system.box is None):
        margin = 0.0 if isinstance(system, Piecewise) else DATA_MARGIN * system.box.width
        return np.stack([system.box.lower - margin, system.box.upper + margin])
    return np.repeat([[-np.inf], [np.inf]], system.n_inputs, axis=1)


def check_sizes(system: System, state_count: int, control_count: int) -> None:
    if (system.n_inputs, system.n_outputs) != (state_count + control_count, state_count):
        raise InputError(
            f"With {state_count} states and {control_count} controls the system must map "
            f"{state_count + control_count} values to {state_count}, but it maps "
            f"{system.n_inputs} to {system.n_outputs}. Its inputs are the state and then the "
            "controls: give both."
        )
    states, outputs = system.input_names[:state_count], system.output_names
    if has_default_names(outputs):
        return
    if any(find_name(name, states) not in (None, i) for i, name in enumerate(outputs)):
        raise InputError(
            f"The system takes the state as {format_list(states)}, but returns it as "
            f"{format_list(outputs)}. Put its outputs in the order of its inputs."
        )


def match_controller_ports(
    controller: System, system: System, state_names: Sequence[str], first_control: int
) -> tuple[list[int], list[int]]:
    """The state for each of the controller's inputs, and its output for each of the controls."""
    controls = system.input_names[first_control : first_control + controller.n_outputs]
    return (
        match_state_inputs(controller, state_names, "the controller"),
        match_names(controller.output_names, controls, "The controller's outputs"),
    )


def match_state_inputs(model: System, state_names: Sequence[str], role: str) -> list[int]:
    """The state for each input of `model`. Only a model that names them may read a subset."""
    if has_default_names(model.input_names) and model.n_inputs != len(state_names):
        raise InputError(
            f"The state has {len(state_names)} values, but {role} takes {model.n_inputs}. Give "
            "one that takes the whole state, or name its inputs with load_model(..., names=...)."
        )
    return match_names(state_names, model.input_names, f"The states for {role}", allow_extra=True)


def get_state_names(system: System, hidden_count: int, control_count: int) -> list[tuple[str, ...]]:
    """The names of the visible state: as inputs if it is fed back, and as outputs."""
    if hidden_count >= system.n_outputs:
        raise InputError(
            f"All {system.n_outputs} outputs are hidden state. Leave some to be the state."
        )
    outputs = system.output_names[hidden_count:]
    if hidden_count and system.n_inputs == hidden_count + control_count:  # no state is fed back
        return [outputs]
    check_sizes(system, system.n_outputs, control_count)
    return [system.input_names[hidden_count : system.n_outputs], outputs]


def closed_loop(
    plant: ModelSource, controller: ModelSource, *, n_states: int | None = None
) -> Model:
    """Compose a plant and a controller into the model x -> plant(x, controller(x)).

    For a controller that is sampled and held in continuous time, use `ClosedLoop`.

    Parameters
    ----------
    plant
        The next state, or dx/dt, from the state and the controls.
    controller
        A model from the state to the controls.
    n_states
        The size of the state. It is needed only if neither model states its size.

    Returns
    -------
    Model
        A model of the state alone.

    Raises
    ------
    InputError
        If the sizes or the names of the two models disagree.

    Examples
    --------
    >>> import polycast as pc
    >>> loop = pc.dynamics.closed_loop(lambda x, u: x + u, lambda x: -0.5 * x, n_states=1)
    >>> loop([2.0]).tolist()
    [1.0]
    """
    if n_states is None and isinstance(plant, SYSTEM_TYPES):
        n_states = plant.n_outputs
    if n_states is None and callable(controller) and not isinstance(controller, SYSTEM_TYPES):
        try:
            policy = load_model(controller)
        except ModelError as error:
            raise ModelError(f"{error} Or give closed_loop the state's size, n_states=.") from error
    else:
        state = np.zeros(as_count(0 if n_states is None else n_states, "n_states", 0, MAX_ENTRIES))
        policy = load_model(load_system(controller, state))
    n = policy.n_inputs
    system = load_model(load_system(plant, np.zeros(n), np.zeros(policy.n_outputs)))
    check_sizes(system, n, policy.n_outputs)
    names = system.input_names[:n]
    state_indices, control_indices = match_controller_ports(policy, system, names, n)

    def step_loop(x: Floats) -> Floats:
        controls = policy(x[state_indices])[control_indices]
        return system(np.concatenate([x, controls]))

    if has_default_names(names) and state_indices == sorted(state_indices):
        names = policy.input_names
    return load_model(step_loop, example=np.zeros(n), names=names)

"""From any importer's spec to a model: trace it, select its outputs, and attach its source."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from polycast.base.arrays import Indices, as_floats, as_indices, as_names, require_finite
from polycast.base.errors import InputError, ModelError, format_list
from polycast.base.names import find_name
from polycast.graph.model import Model, Port
from polycast.importers.inputs import FixedInputs, InputLayout, as_item_list, check_entry_count
from polycast.importers.source import Source, check_near_example
from polycast.importers.spec import Example, ModelSpec, Trace, TraceCall
from polycast.importers.step_equivalence import CallLayout, check_step_equivalence
from polycast.tracing.builder import Builder
from polycast.tracing.element_types import declare_float_type
from polycast.tracing.layers.stepping import ONE_STEP_REMEDY, SteppingBuilder
from polycast.tracing.tensor import Tensor, get_indices

type OutputSelection = str | int | Iterable[str | int]


def assemble_model(
    read_spec: Callable[[Example], ModelSpec],
    example: Example = None,
    outputs: OutputSelection | None = None,
    fixed: FixedInputs | None = None,
    names: Iterable[str] | None = None,
    step: bool = False,
) -> Model:
    """Trace the spec `read_spec(example)`. The options are those of `load_model`."""
    spec = read_spec(example)
    layout = InputLayout(spec, example, fixed, names, step)
    selected: list[str | int] | None = None if outputs is None else as_item_list(outputs)
    requested = _get_requested_tensors(spec, selected)

    def trace(builder: Builder, n_states: int = 0) -> tuple[TraceCall, Trace]:
        for input_spec in spec.inputs:
            declare_float_type(builder, np.dtype(input_spec.dtype).name)
        call = TraceCall(layout.build_tensors(builder, n_states), requested, builder, layout.whole)
        return call, spec.forward(call)

    if not step:
        model = _build_model(spec, layout, selected, *trace(Builder(layout.n_free)))
        if isinstance(source := model.source, Source) and source.is_live:
            model.source = replace(
                source,
                retrace=lambda: assemble_model(read_spec, example, selected, fixed, names).graph,
            )
        model.limits = None if fixed else spec.limits
        return model

    # A first run measures the state, and is compared with the source, which has no state input.
    try:
        first_run = trace(trial := SteppingBuilder(0, layout.n_free))
    except ModelError as error:
        if type(error) is not ModelError:
            raise
        cause = error.__cause__ or error
        raise ModelError(f"The model fails on one step ({cause}). {ONE_STEP_REMEDY}") from error
    if not (n_states := trial.n_taken):
        raise InputError("The model has no recurrent layer to take one step of. Drop `step`.")
    _build_model(spec, layout, selected, *first_run, is_named=False)

    def read_longer_spec(samples: Mapping[str, Example]) -> ModelSpec:
        # A module that takes *args can be given its samples only in order.
        return read_spec(samples if isinstance(example, Mapping) else (*samples.values(),) or None)

    one_step = CallLayout(layout.shapes, layout.samples, layout.whole, requested)
    check_step_equivalence(read_longer_spec, spec, one_step, n_states)
    layout.convert_to_state(np.concatenate(trial.replaced))
    builder = SteppingBuilder(n_states, layout.n_free)
    return _build_step_model(spec, layout, selected, builder, trace(builder, n_states)[1])


def _build_model(
    spec: ModelSpec,
    layout: InputLayout,
    selected: Sequence[str | int] | None,
    call: TraceCall,
    trace: Trace,
    is_named: bool = True,
) -> Model:
    builder = call.builder
    tensors = _get_output_indices(trace, builder)
    ports, output_names, positions = _select_outputs(spec, tensors, selected)
    graph = builder.finish(_concatenate(tensors.values())[positions])
    input_names = layout.get_final_names(0) if is_named else None
    model = Model(graph, layout.get_ports(), ports, input_names, output_names)
    model.input_dtype, model.epsilon = layout.get_narrowest_dtype(), builder.epsilon
    if trace.reference is None and not builder.inner_calls:
        return model

    arguments = defaultdict(list)
    for inner, indices in builder.inner_calls:
        arguments[inner].append(indices)
    model.source = source = Source(
        graph,
        trace.reference,
        [
            builder.get_constant_values(x.indices) if isinstance(x, Tensor) else x
            for x in call.inputs
        ],
        [
            np.where(x.indices < graph.n_inputs, x.indices, -1) if isinstance(x, Tensor) else None
            for x in call.inputs
        ],
        {name: indices.size for name, indices in tensors.items()},
        positions,
        [(inner, builder.finish(_concatenate(parts))) for inner, parts in arguments.items()],
    )
    if trace.reference is not None and trace.reference.samples is not None:
        point = np.zeros(graph.n_inputs)
        for entries, sample in zip(source.input_indices, trace.reference.samples, strict=True):
            if entries is not None and sample is not None:
                require_finite(values := as_floats(sample, "The example"), "The example")
                point[entries[entries >= 0]] = values.reshape(entries.shape)[entries >= 0]
        check_near_example(source, point, model.epsilon)
    return model


def _build_step_model(
    spec: ModelSpec,
    layout: InputLayout,
    selected: Sequence[str | int] | None,
    builder: SteppingBuilder,
    trace: Trace,
) -> Model:
    tensors = _get_output_indices(trace, builder)
    ports, output_names, positions = _select_outputs(spec, tensors, selected)
    states = [get_indices(state, builder) for state in builder.next_states]
    input_names = layout.get_final_names(builder.n_states)
    state_port = Port("state", (builder.n_states,))
    model = Model(
        builder.finish(_concatenate([*states, _concatenate(tensors.values())[positions]])),
        [state_port, *layout.get_ports()],
        [state_port, *ports],
        input_names,
        [f"{name}_next" for name in input_names[: builder.n_states]] + output_names,
        builder.get_constant_values(np.concatenate(builder.replaced)),
    )
    model.input_dtype, model.epsilon = layout.get_narrowest_dtype(), builder.epsilon
    return model


def _concatenate(parts: Iterable[Indices]) -> Indices:
    return np.concatenate([np.empty(0, np.int64), *(part.ravel() for part in parts)])


def _get_output_indices(trace: Trace, builder: Builder) -> dict[str, Indices]:
    check_entry_count(sum(getattr(y, "size", 1) for y in trace.outputs.values()), "outputs")
    return {name: get_indices(y, builder) for name, y in trace.outputs.items()}


def _get_requested_tensors(
    spec: ModelSpec, selected: Sequence[str | int] | None
) -> tuple[str, ...]:
    """Return the tensors to compute. Single entries are counted over all the outputs."""
    known = {*spec.outputs, *spec.inner}
    names = [item for item in selected or () if isinstance(item, str)]
    for name in names:  # checked before the run, which may fail on an output that was not meant
        is_entry = (
            re.fullmatch(r"y\d+", name) or find_name(name, spec.output_names or ()) is not None
        )
        if spec.outputs and name not in known and not is_entry:
            raise _make_unknown_output_error(name, spec.outputs)
    tensors = [name for name in names if name in known]
    if selected and len(tensors) == len(selected):
        return tuple(tensors)
    return tuple(dict.fromkeys([*spec.outputs, *tensors]))


def _make_unknown_output_error(name: str, tensors: Sequence[str]) -> InputError:
    return InputError(
        f"The model has no output {name!r}. In outputs= or --output-name, use a tensor "
        f"({format_list(tensors)}), or one entry by its name or position."
    )


def _select_outputs(
    spec: ModelSpec, traced: Mapping[str, Indices], selected: Sequence[str | int] | None
) -> tuple[list[Port], list[str], Indices]:
    """Return the ports and names of the selected outputs, and their positions in the traced
    tensors, flattened and joined."""
    offsets = accumulate((indices.size for indices in traced.values()), initial=0)
    tensors = {
        name: offset + np.arange(indices.size).reshape(indices.shape)
        for (name, indices), offset in zip(traced.items(), offsets, strict=False)
    }
    declared = [name for name in spec.outputs or tensors if name in tensors]
    sizes = [tensors[name].size for name in declared]
    starts = dict(zip(declared, accumulate([0, *sizes]), strict=False))
    entries = _concatenate(tensors[name] for name in declared)
    own_names = spec.output_names
    if own_names is not None and len(own_names) != len(entries):  # some tensors were left out
        own_names = None
    entry_names = as_names(own_names, len(entries), "y")
    if selected is None:
        return [Port(name, tensors[name].shape) for name in declared], list(entry_names), entries

    ports, parts = [], []
    names: list[str] = []
    for item in selected:
        if isinstance(item, str) and item in tensors:
            ports.append(Port(item, tensors[item].shape))
            parts.append(tensors[item])
            if own_names is not None and item in starts:
                names += entry_names[starts[item] :][: tensors[item].size]
        elif isinstance(item, str) and find_name(item, entry_names) is None:
            raise _make_unknown_output_error(item, declared)
        else:
            (index,) = as_indices([item], entry_names, "outputs")
            ports.append(Port(entry_names[index], ()))
            parts.append(entries[index : index + 1])
            names.append(entry_names[index])
    if not ports or len(set(ports)) < len(ports):
        raise InputError(
            f"outputs is empty or lists an entry twice: {selected!r:.80}. List each output once."
        )
    positions = _concatenate(parts)
    is_named = len(set(names)) == len(positions)
    return ports, list(as_names(names if is_named else None, len(positions), "y")), positions

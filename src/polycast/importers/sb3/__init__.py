"""Stable-Baselines3 policies (PPO, A2C, SAC, TD3, DDPG, DQN), live or as .zip files."""

import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from polycast.base.arrays import as_floats, as_number
from polycast.base.errors import InputError, ModelError
from polycast.importers.errors import wrap_model_errors
from polycast.importers.sb3.archive import read_policy, read_statistics
from polycast.importers.sb3.policy import Policy, Statistics
from polycast.importers.spec import (
    Example,
    InputSpec,
    ModelSpec,
    ObservationStatistics,
    Reference,
    Trace,
    TraceCall,
)
from polycast.tracing.element_types import declare_float_type
from polycast.tracing.tensor import Operand


def read_spec(
    source: Any,
    example: Example,
    activation: str | None = None,
    observation_statistics: ObservationStatistics | None = None,
) -> ModelSpec:
    is_file = isinstance(source, str | os.PathLike)
    description = str(source) if is_file else "the policy"
    remedy = "Check that Stable-Baselines3 loads it, and save it again."
    live = None if is_file else import_module("polycast.importers.sb3.live")
    with wrap_model_errors(description, remedy):
        policy = live.convert_policy(source) if live else read_policy(Path(source), activation)
    statistics = _get_statistics(observation_statistics, policy)
    names = list(policy.observation_spaces)

    def normalize(inputs: Operand) -> list[Operand]:
        pairs = zip(names, inputs, strict=True)
        return [statistics[name].normalize(x) if name in statistics else x for name, x in pairs]

    def evaluate(*inputs: Operand) -> dict[str, Operand]:
        if live is None:
            return policy.compute_outputs(normalize(inputs))
        return {"action": live.predict_action(source, names, normalize(inputs))}

    def forward(call: TraceCall) -> Trace:
        declare_float_type(call.builder, "float32")
        with wrap_model_errors(description, remedy), call.builder.use_label("the policy"):
            outputs = policy.compute_outputs(normalize(call.inputs))
        centers = [statistics[name].mean if name in statistics else None for name in names]
        reference = Reference(evaluate, centers if live else None)
        return Trace({name: outputs[name] for name in call.requested}, reference)

    input_specs = [
        InputSpec(name, space.shape, np.float64 if space.dtype == np.float64 else np.float32)
        for name, space in policy.observation_spaces.items()
    ]
    return ModelSpec(
        input_specs, forward, ["action"], ["scores"] * (policy.action_space.kind != "Box")
    )


def _get_statistics(provided: Any, policy: Policy) -> dict[str, Statistics]:
    if provided is None and policy.needs_statistics:
        raise ModelError(
            "The policy was trained under VecNormalize, whose statistics are stored apart from it. "
            "Give observation_statistics= or --observation-statistics: the wrapper or its .pkl "
            "file, or False (on the command line, none) if your inputs are already normalised."
        )
    if provided is None or provided is False:
        return {}
    if isinstance(provided, str | os.PathLike):
        with wrap_model_errors(str(provided), "Give the file that VecNormalize.save wrote."):
            statistics = read_statistics(Path(provided))
    elif hasattr(provided, "norm_obs"):
        statistics = import_module("polycast.importers.sb3.live").convert_statistics(provided)
    elif isinstance(provided, Mapping) and {"mean", "var"} <= provided.keys() <= {
        *Statistics._fields
    }:
        statistics = {"observation": Statistics(**provided)}
    else:
        raise InputError(
            "observation_statistics must be a VecNormalize, its file, False, or a dictionary with "
            f"mean and var (and perhaps clip_obs and epsilon); got {provided!r:.60}."
        )
    return {name: _check_statistics(name, item, policy) for name, item in statistics.items()}


def _check_statistics(name: str, statistics: Statistics, policy: Policy) -> Statistics:
    mean, var = (as_floats(x, "observation_statistics").copy() for x in statistics[:2])
    limit, epsilon = (as_number(x, "observation_statistics") for x in statistics[2:])
    shapes = {key: space.shape for key, space in policy.observation_spaces.items()}
    if not mean.shape == var.shape == shapes.get(name):
        raise InputError(
            f"observation_statistics gives {name!r} the shape {mean.shape}, but the policy's "
            f"observations are {shapes}. Give the statistics that belong to this policy."
        )
    if not (np.isfinite(mean + var).all() and (var + epsilon > 0).all() and limit > 0):
        raise InputError(
            "observation_statistics needs a finite mean, and var + epsilon and clip_obs above 0."
        )
    return Statistics(mean, var, limit, epsilon)

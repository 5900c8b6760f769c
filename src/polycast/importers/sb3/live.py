"""A live Stable-Baselines3 algorithm or policy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor

from polycast.base.errors import UnsupportedError
from polycast.importers import torch as torch_importer
from polycast.importers.assemble import assemble_model
from polycast.importers.sb3.policy import (
    ACTIVATIONS,
    Policy,
    Space,
    Statistics,
    Step,
    check_spaces,
    flatten_observations,
    make_linear_step,
    shows_normalization,
)
from polycast.tracing.guards import reject_overrides
from polycast.tracing.tensor import Operand

_ACTION_METHODS = (
    "predict", "_predict", "forward", "extract_features", "get_distribution", "unscale_action",
    "_get_action_dist_from_latent", "get_action_dist_params", "obs_to_tensor", "forward_actor",
)  # fmt: skip


def convert_policy(source: Any) -> Policy:
    policy = source if isinstance(source, BasePolicy) else getattr(source, "policy", None)
    if not isinstance(policy, BasePolicy):
        raise UnsupportedError(
            f"A {type(source).__name__} is not a policy. Give the algorithm, or its .policy."
        )
    actor = getattr(policy, "actor", getattr(policy, "q_net", policy))
    actor = actor if isinstance(actor, BasePolicy) else policy
    for part in (source, policy, actor):
        reject_overrides(part, "stable_baselines3", _ACTION_METHODS)

    observation_spaces = {
        name: _convert_space(space)
        for name, space in getattr(
            policy.observation_space, "spaces", {"observation": policy.observation_space}
        ).items()
    }
    check_spaces(observation_spaces)
    extractor, tail = actor.features_extractor, []
    if isinstance(actor, ActorCriticPolicy):
        extractor, latent = actor.pi_features_extractor, actor.mlp_extractor
        if not type(latent).__module__.startswith("stable_baselines3."):
            modules = [latent.forward_actor, actor.action_net]
        else:
            modules = [latent.policy_net, actor.action_net]
        tail = [np.tanh] * actor.squash_output
    elif hasattr(actor, "latent_pi"):  # SAC
        modules, tail = [actor.latent_pi, actor.mu], [np.tanh]
    else:  # TD3, whose network ends with its tanh, or DQN
        modules = [actor.mu if hasattr(actor, "mu") else actor.q_net]

    get_wrapper = getattr(source, "get_vec_normalize_env", lambda: None)
    needs_statistics = getattr(get_wrapper(), "norm_obs", None)
    if needs_statistics is None:
        observations = (getattr(source, key, None) for key in ("_last_obs", "_last_original_obs"))
        is_on_policy = isinstance(policy, ActorCriticPolicy)
        needs_statistics = shows_normalization(observation_spaces, is_on_policy, *observations)
    return Policy(
        observation_spaces,
        _convert_space(policy.action_space),
        _convert_extractor(extractor, policy.observation_space),
        [*_convert_modules(modules), *tail],
        bool(policy.squash_output),
        needs_statistics,
    )


def _convert_space(space: Any) -> Space:
    converted = Space(type(space).__name__, space.shape, space.dtype)
    if isinstance(space, spaces.Box):
        return converted._replace(low=space.low.astype(float), high=space.high.astype(float))
    return converted._replace(
        counts=np.ravel(getattr(space, "nvec", getattr(space, "n", 0))).tolist()
    )


def _convert_extractor(extractor: Any, space: Any) -> Callable[[Sequence[Operand]], Operand]:
    if type(extractor) in (FlattenExtractor, CombinedExtractor):
        return flatten_observations
    if isinstance(space, spaces.Dict):
        raise UnsupportedError(
            f"The features extractor {type(extractor).__name__} takes a Dict observation. Give "
            "load_model a torch function that builds the dictionary and calls the actor."
        )
    step = _trace_module(extractor)
    return lambda observations: step(observations[0])


def _convert_modules(modules: Any) -> Iterator[Step]:
    """Linear layers and plain activations are read directly, which saves starting torch.export."""
    for module in modules:
        name = type(module).__name__
        is_plain = type(module) is getattr(torch.nn, name, None) and not (
            module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        )
        if is_plain and name == "Sequential":
            yield from _convert_modules(module)
        elif is_plain and name == "Linear":
            parameters = (module.weight, module.bias)
            yield make_linear_step(*(p if p is None else p.numpy(force=True) for p in parameters))
        elif (
            is_plain
            and name in ACTIVATIONS
            and vars(module) | {"training": True} == vars(type(module)())
        ):
            yield ACTIVATIONS[name]
        else:
            yield _trace_module(module)


def _trace_module(module: Any) -> Step:
    def apply(x: Operand) -> Operand:
        with _preserve_modes(owner := getattr(module, "__self__", module)):
            owner.eval()  # as predict does
            model = assemble_model(
                partial(torch_importer.read_spec, module), torch.zeros(1, *x.shape)
            )
        return model(x.ravel())

    return apply


def predict_action(source: Any, names: Sequence[str], observations: Sequence[Operand]) -> Operand:
    """Return what `predict` does, and leave the policy in its training mode."""
    policy = getattr(source, "policy", source)
    is_dict = isinstance(policy.observation_space, spaces.Dict)
    observation = dict(zip(names, observations, strict=True)) if is_dict else observations[0]
    with _preserve_modes(policy):
        return source.predict(observation, deterministic=True)[0]


@contextmanager
def _preserve_modes(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def convert_statistics(wrapper: Any) -> dict[str, Statistics]:
    if not wrapper.norm_obs:
        return {}
    moments = wrapper.obs_rms
    return {
        name: Statistics(np.array(m.mean), np.array(m.var), wrapper.clip_obs, wrapper.epsilon)
        for name, m in (moments if isinstance(moments, dict) else {"observation": moments}).items()
    }

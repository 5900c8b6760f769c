"""A Stable-Baselines3 policy as plain data, and its deterministic action."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import UnsupportedError
from polycast.tracing import activations
from polycast.tracing.tensor import Operand, apply_function
from polycast.tracing.verbatim import mark_verbatim

type Step = Callable[[Operand], Operand]

# The classes of torch.nn with their default arguments, which is how a policy builds them.
ACTIVATIONS: dict[str, Step] = {
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0.0),
    "ReLU6": lambda x: np.clip(x, 0.0, 6.0),
    "Hardtanh": lambda x: np.clip(x, -1.0, 1.0),
    "LeakyReLU": lambda x: apply_function(x, "leaky_relu", 0.01),
    "ELU": lambda x: apply_function(x, "elu", 1.0),
    "Softplus": lambda x: apply_function(x, "cut_softplus", np.nextafter(20.0, np.inf)),
    "CELU": activations.celu,
    "GELU": activations.gelu,
    "Hardswish": activations.hard_swish,
    "Identity": np.copy,
    "Mish": activations.mish,
    "SELU": activations.selu,
    "SiLU": activations.silu,
    "Sigmoid": activations.sigmoid,
    "Softsign": activations.softsign,
}


class Space(NamedTuple):
    """A Gymnasium space: Box, Discrete, MultiDiscrete or MultiBinary."""

    kind: str
    shape: tuple[int, ...]
    dtype: np.dtype
    low: Floats | None = None  # of a Box
    high: Floats | None = None
    counts: Sequence[int] = ()  # of each discrete choice


class Statistics(NamedTuple):
    """What VecNormalize does to one observation."""

    mean: Floats
    var: Floats
    clip_obs: float = 10.0
    epsilon: float = 1e-8

    def normalize(self, x: Operand) -> Operand:
        scaled = (x - self.mean) / np.sqrt(self.var + self.epsilon)
        return np.clip(scaled, -self.clip_obs, self.clip_obs)


@dataclass(frozen=True)
class Policy:
    observation_spaces: Mapping[str, Space]  # "observation", or the entries of a Dict space
    action_space: Space
    extract_features: Callable[[Sequence[Operand]], Operand]
    steps: Sequence[Step]  # from the features to the scores or the unscaled action
    is_squashed: bool  # whether that action lies in [-1, 1], to be mapped onto the action space
    needs_statistics: bool  # whether there is evidence of training under VecNormalize

    def compute_outputs(self, observations: Sequence[Operand]) -> dict[str, Operand]:
        """Return the deterministic action and, for a discrete one, the logits or Q-values."""
        y, space = self.extract_features(observations), self.action_space
        for step in self.steps:
            y = step(y)
        if space.kind == "Box":
            assert space.low is not None and space.high is not None
            y = y.reshape(space.shape)
            if self.is_squashed:
                return {"action": (y + 1.0) * (0.5 * (space.high - space.low)) + space.low}
            is_uniform = (space.low == space.low.min()).all() & (
                space.high == space.high.max()
            ).all()
            limits = (space.low.min(), space.high.max()) if is_uniform else (space.low, space.high)
            return {"action": np.clip(y, *limits)}
        if space.kind == "MultiBinary":
            return {"action": (y > 0).reshape(space.shape), "scores": y}
        choices = [np.argmax(part) for part in np.split(y, np.cumsum(space.counts)[:-1])]
        return {"action": np.stack(choices).reshape(space.shape), "scores": y}


def flatten_observations(observations: Sequence[Operand]) -> Operand:
    return np.concatenate([x.ravel() for x in observations])


def make_linear_step(weight: Operand, bias: Operand) -> Step:
    matrix = mark_verbatim(weight.T)
    offset = 0.0 if bias is None else np.array(bias, np.float64)
    return lambda x: x @ matrix + offset


def check_spaces(observation_spaces: Mapping[str, Space]) -> None:
    for name, space in observation_spaces.items():
        if space.kind not in ("Box", "MultiBinary") or space.dtype == np.uint8:
            raise UnsupportedError(
                f"The policy's {name!r} is a {space.kind} space of {space.dtype}, and polycast "
                "needs real-valued observations. Give load_model a torch function of the "
                "preprocessed observation instead."
            )


def shows_normalization(
    spaces: Mapping[str, Space], is_on_policy: bool, last: Operand, last_original: Operand
) -> bool:
    """Whether an algorithm's last observation, and its original, show training under VecNormalize.

    An on-policy algorithm keeps the original only then. An off-policy one always does, so there the
    evidence is a last observation that the environment cannot have produced.
    """
    if last_original is None or is_on_policy:
        return last_original is not None
    for name, space in spaces.items():
        x = last[name] if isinstance(last, Mapping) else last
        if x is not None and space.low is not None and space.high is not None:
            margin = 1e-3 * (space.high - space.low)
            if ((x < space.low - margin) | (x > space.high + margin)).any():
                return True
    return False

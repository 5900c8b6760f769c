"""The .zip file of a Stable-Baselines3 algorithm, and the .pkl file of a VecNormalize wrapper.

Both hold pickles, which are parsed as data and never loaded.
"""

import base64
import io
import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from polycast.base.errors import InputError, UnsupportedError, format_list
from polycast.files.access import read_bytes
from polycast.importers.containers import read_member
from polycast.importers.pickles import (
    Item,
    Record,
    TorchArchive,
    decode_array,
    decode_dtype,
    get_mapping,
    parse_pickle,
)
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
from polycast.tracing.tensor import Operand

MAX_METADATA_BYTES = 2**28

# By the module of the policy's class: the prefixes of its actor's layers, in order, and the
# activation that the class uses unless policy_kwargs names another.
_ARCHITECTURES = {
    "stable_baselines3.common.policies": (
        ("mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net"),  # shared until 1.8
        "Tanh",
    ),
    "stable_baselines3.sac.policies": (("actor.latent_pi", "actor.mu"), "ReLU"),
    "stable_baselines3.td3.policies": (("actor.mu",), "ReLU"),
    "stable_baselines3.dqn.policies": (("q_net.q_net",), "ReLU"),
}
_LOAD_REMEDY = "If you trust the file, load it with Stable-Baselines3, and give load_model that."


def read_policy(path: Path, activation: str | None) -> Policy:
    with zipfile.ZipFile(path) as archive:
        data = json.loads(read_member(archive, "data", MAX_METADATA_BYTES))
        weights = TorchArchive(io.BytesIO(read_member(archive, "policy.pth")))

    def read_entry(key: str) -> Item:
        entry = data.get(key)
        is_pickled = isinstance(entry, dict) and ":serialized:" in entry
        return parse_pickle(base64.b64decode(entry[":serialized:"])) if is_pickled else entry

    class_name, options = read_entry("policy_class").name, read_entry("policy_kwargs") or {}
    module = class_name.rpartition(".")[0]
    extractor = getattr(options.get("features_extractor_class"), "name", "")
    is_flat = re.fullmatch(r"|stable_baselines3\..*\.(Flatten|Combined)Extractor", extractor)
    if module not in _ARCHITECTURES or "Cnn" in class_name or not is_flat:
        raise UnsupportedError(
            f"{path} has a custom or convolutional policy or features extractor, which is code "
            f"that polycast does not run. {_LOAD_REMEDY}"
        )
    prefixes, default_activation = _ARCHITECTURES[module]
    spaces = _decode_spaces(read_entry("observation_space"))
    check_spaces(spaces)
    steps = _read_layers(
        weights, prefixes, _choose_activation(options, default_activation, activation)
    )
    if ".sac." in module and data.get("use_sde") and (limit := options.get("clip_mean", 2.0)) > 0:
        steps.append(lambda x: np.clip(x, -limit, limit))
    is_squashed = ".sac." in module or ".td3." in module or bool(options.get("squash_output"))
    if is_squashed:
        steps.append(np.tanh)

    last, original = (
        _decode_observation(read_entry(k)) for k in ("_last_obs", "_last_original_obs")
    )
    needs_statistics = shows_normalization(spaces, ".common." in module, last, original)
    if original is not None:  # RL Zoo keeps the wrapper in a directory beside the file
        patterns = ("vec*normalize*.pkl", "*/vecnormalize.pkl", "*_vecnormalize_*.pkl")
        needs_statistics |= any(any(path.parent.glob(pattern)) for pattern in patterns)
    action_space = _decode_space(read_entry("action_space"))
    return Policy(spaces, action_space, flatten_observations, steps, is_squashed, needs_statistics)


def _choose_activation(options: Mapping[str, Item], default: str, provided: str | None) -> Step:
    stored: str | None = default
    if "activation_fn" in options:
        function = options["activation_fn"]
        is_class = isinstance(function, Record) and not function.arguments
        module, _, stored = (function.name if is_class else "").rpartition(".")
        stored = stored if module.startswith("torch.nn.") and stored in ACTIVATIONS else None
    if provided is None and stored is None:
        raise InputError(
            "The file does not say which activation the policy uses: activation_fn is custom code. "
            f"Give activation= or --activation, one of: {format_list(list(ACTIVATIONS), 20)}. "
            + _LOAD_REMEDY
        )
    names = {name.lower(): name for name in ACTIVATIONS}
    name = stored if provided is None else names.get(str(provided).lower().replace("_", ""))
    if name is None or stored not in (None, name):
        expected = stored or f"one of: {format_list(list(ACTIVATIONS), 20)}"
        raise InputError(f"activation is {provided!r}, but this policy takes {expected}.")
    return ACTIVATIONS[name]


def _read_layers(weights: TorchArchive, prefixes: tuple[str, ...], activation: Step) -> list[Step]:
    """Return the actor's linear layers, with the activation between each and the next."""
    state, steps = get_mapping(weights.content), []
    for key in state:
        if "features_extractor." in key:
            raise UnsupportedError(f"The policy has the custom layer {key!r}. {_LOAD_REMEDY}")
    for key in (key for prefix in prefixes for key in state if key.startswith(f"{prefix}.")):
        layer, _, parameter = key.rpartition(".")
        if parameter == "weight" and len(state[key].arguments[2]) == 2:
            bias = weights.read_tensor(state[f"{layer}.bias"])
            steps += [make_linear_step(weights.read_tensor(state[key]), bias), activation]
        elif parameter != "bias":
            raise UnsupportedError(f"The policy has the custom layer {key!r}. {_LOAD_REMEDY}")
    if not steps:
        raise ValueError("policy.pth has no layer of the actor")
    return steps[:-1]


def _decode_spaces(item: Record) -> dict[str, Space]:
    if not item.name.endswith(".Dict"):
        return {"observation": _decode_space(item)}
    return {key: _decode_space(space) for key, space in get_mapping(item.state["spaces"]).items()}


def _decode_space(item: Record) -> Space:
    kind, state = item.name.rpartition(".")[2], item.state
    if not item.name.startswith("gym") or not kind.endswith(("Box", "Discrete", "Binary")):
        raise UnsupportedError(f"The space {item.name} is not supported. {_LOAD_REMEDY}")
    shape = tuple(int(decode_array(n)) for n in state.get("_shape", state.get("shape")))
    space = Space(kind, shape, decode_dtype(state["dtype"]))
    if kind == "Box":
        low, high = (decode_array(state[key]).astype(np.float64) for key in ("low", "high"))
        return space._replace(low=low, high=high)
    if kind == "MultiBinary":
        return space
    counts = decode_array(state["n" if kind == "Discrete" else "nvec"])
    return space._replace(counts=counts.astype(np.int64).ravel().tolist())


def _decode_observation(item: Item) -> Operand:
    if isinstance(item, dict) or getattr(item, "name", "") == "collections.OrderedDict":
        return {key: decode_array(value) for key, value in get_mapping(item).items()}
    return None if item is None else decode_array(item)


def read_statistics(path: Path) -> dict[str, Statistics]:
    """Return the statistics in a file of VecNormalize.save, by observation name."""
    state = parse_pickle(read_bytes(path, MAX_METADATA_BYTES)).state
    if not state["norm_obs"]:
        return {}
    moments = state["obs_rms"]
    by_name = {"observation": moments} if isinstance(moments, Record) else moments
    limits = [float(decode_array(state[key])) for key in ("clip_obs", "epsilon")]
    return {
        name: Statistics(
            decode_array(item.state["mean"]).astype(np.float64),
            decode_array(item.state["var"]).astype(np.float64),
            *limits,
        )
        for name, item in by_name.items()
    }

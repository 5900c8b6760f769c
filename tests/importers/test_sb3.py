"""Stable-Baselines3 policies, live and saved, against their own `predict`."""

import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import polycast as pc
from polycast.importers import check_source

sb3 = pytest.importorskip("stable_baselines3")
import gymnasium  # noqa: E402
import torch  # noqa: E402
from gymnasium import spaces  # noqa: E402
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

OBSERVATION = spaces.Box(5, 9, (3,))
TORQUE = spaces.Box(np.float32([-1 / 3, 0]), np.float32([0.7, 2]))
POINTS = np.random.default_rng(0).normal(size=(30, 3)).astype("f4") * 3


class Plant(gymnasium.Env):
    def __init__(self, action_space=TORQUE, observation_space=OBSERVATION):
        self.action_space, self.observation_space = action_space, observation_space
        observation_space.seed(0)

    def reset(self, **options):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def make_algorithm(name, env, policy="MlpPolicy", policy_kwargs=None, **options):
    options |= {"n_steps": 4} if name in ("PPO", "A2C") else {"buffer_size": 10}
    policy_kwargs = {"net_arch": [5, 4]} | (policy_kwargs or {})
    algorithm = getattr(sb3, name)(policy, env, policy_kwargs=policy_kwargs, seed=0, **options)
    for weight in algorithm.policy.parameters():
        weight.data.normal_(0, 0.6)
    return algorithm


def assert_like_predict(model, algorithm, points=POINTS, observations=POINTS):
    expected = algorithm.predict(observations, deterministic=True)[0].reshape(len(points), -1)
    np.testing.assert_allclose(model(points), expected, atol=2e-5)
    check_source(model, points.min(axis=0), points.max(axis=0))


@pytest.mark.parametrize(
    ("name", "action_space", "options"),
    [
        ("PPO", TORQUE, {}),
        ("PPO", TORQUE, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        ("PPO", spaces.Discrete(3), {"policy_kwargs": {"activation_fn": torch.nn.ELU}}),
        ("PPO", spaces.MultiDiscrete([2, 3]), {"policy_kwargs": {"net_arch": []}}),
        ("A2C", spaces.MultiBinary(2), {"policy_kwargs": {"activation_fn": torch.nn.Softplus}}),
        ("SAC", TORQUE, {}),
        ("SAC", TORQUE, {"use_sde": True, "policy_kwargs": {"clip_mean": 0.5}}),
        ("TD3", TORQUE, {"policy_kwargs": {"activation_fn": torch.nn.LeakyReLU}}),
        ("DQN", spaces.Discrete(4), {"policy_kwargs": {"activation_fn": torch.nn.Tanh}}),
    ],
)
def test_load_model_matches_predict(tmp_path, name, action_space, options):
    algorithm = make_algorithm(name, Plant(action_space), **options)
    algorithm.save(tmp_path / "policy.zip")
    for source in (algorithm, algorithm.policy, tmp_path / "policy.zip"):
        assert_like_predict(pc.load_model(source), algorithm)


def test_load_model_selects_q_values():
    algorithm = make_algorithm("DQN", Plant(spaces.Discrete(4)))
    expected = algorithm.q_net(torch.tensor(POINTS)).detach()
    np.testing.assert_allclose(pc.load_model(algorithm, outputs="scores")(POINTS), expected, 1e-4)


def test_load_model_joins_dict_observations(tmp_path):
    space = spaces.Dict({"rate": spaces.Box(-1, 1, (1,)), "angle": spaces.Box(-1, 1, (2,))})
    algorithm = make_algorithm("SAC", Plant(TORQUE, space), "MultiInputPolicy")
    algorithm.save(tmp_path / "policy.zip")
    for source in (algorithm, tmp_path / "policy.zip"):
        model = pc.load_model(source)
        columns = np.split(POINTS, [model.inputs[0].shape[0]], axis=1)
        observations = {port.name: x for port, x in zip(model.inputs, columns, strict=True)}
        assert_like_predict(model, algorithm, observations=observations)


@pytest.mark.parametrize("name", ["PPO", "TD3"])
def test_load_model_requires_observation_statistics(tmp_path, name):
    wrapper = VecNormalize(DummyVecEnv([Plant]), clip_obs=2.0)
    algorithm = make_algorithm(name, wrapper).learn(8)
    algorithm.save(tmp_path / "policy.zip")
    wrapper.save(tmp_path / "statistics.pkl")
    moments = {"mean": wrapper.obs_rms.mean, "var": wrapper.obs_rms.var, "clip_obs": 2.0}
    for source in (algorithm, tmp_path / "policy.zip"):
        with pytest.raises(pc.ModelError, match="observation_statistics="):
            pc.load_model(source)
        for statistics in (wrapper, tmp_path / "statistics.pkl", moments):
            model = pc.load_model(source, observation_statistics=statistics)
            assert_like_predict(model, algorithm, POINTS + 7, wrapper.normalize_obs(POINTS + 7))
        assert_like_predict(pc.load_model(source, observation_statistics=False), algorithm)
    with pytest.raises(pc.InputError, match=r"shape \(2,\)"):
        pc.load_model(algorithm, observation_statistics={"mean": [0, 0], "var": [1, 1]})


def test_load_model_requires_name_of_custom_activation(tmp_path):
    options = {"activation_fn": lambda: torch.nn.SiLU()}
    algorithm = make_algorithm("TD3", Plant(), policy_kwargs=options).learn(8)
    algorithm.save(path := tmp_path / "policy.zip")
    with pytest.raises(pc.InputError, match="activation="):
        pc.load_model(path)
    assert_like_predict(pc.load_model(path, activation="silu"), algorithm)
    make_algorithm("PPO", Plant()).save(path)
    with pytest.raises(pc.InputError, match="takes Tanh"):
        pc.load_model(path, activation="relu")


class Squares(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)

    def forward(self, x):
        return x * x / 9


def test_load_model_traces_custom_modules_of_live_policy(tmp_path):
    activation = partial(torch.nn.LeakyReLU, 0.3)
    options = {"features_extractor_class": Squares, "activation_fn": activation}
    algorithm = make_algorithm("PPO", Plant(), policy_kwargs=options)
    assert_like_predict(pc.load_model(algorithm), algorithm)
    algorithm.save(tmp_path / "policy.zip")
    with pytest.raises(pc.UnsupportedError, match="features extractor"):
        pc.load_model(tmp_path / "policy.zip")


def test_load_model_rejects_overridden_predict():
    class Guarded(sb3.PPO):
        def predict(self, observation, **options):
            return super().predict(np.minimum(observation, 8), **options)

    with pytest.raises(pc.UnsupportedError, match="overrides the method 'predict'"):
        pc.load_model(Guarded("MlpPolicy", Plant()))


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_load_model_reads_file_without_running_code(tmp_path):
    algorithm = make_algorithm("PPO", Plant())
    algorithm.policy_kwargs["optimizer_kwargs"] = CreatesFile(str(tmp_path / "mark"))
    algorithm.save(tmp_path / "policy.zip")
    code = "import sys, polycast; polycast.load_model('policy.zip'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert not {"torch", "stable_baselines3", "gymnasium"} & set(modules.split())
    (tmp_path / "s.pkl").write_bytes(pickle.dumps(CreatesFile(str(tmp_path / "mark"))))
    with pytest.raises(pc.ModelError, match=r"VecNormalize\.save"):
        pc.load_model(tmp_path / "policy.zip", observation_statistics=tmp_path / "s.pkl")
    assert not (tmp_path / "mark").exists()

"""One step of a recurrent model retraces its sequence, or is refused by name."""

import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import polycast as pc

os.environ["KERAS_BACKEND"] = "torch"
import keras
from keras import layers

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Recurrent(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.gru, self.decoder = nn.GRU(2, 2, batch_first=True), nn.GRU(2, 2, batch_first=True)
        self.cell, self.dilated = nn.GRUCell(2, 2), nn.Conv1d(2, 2, 3, padding=8, dilation=8)
        self.function = function
        self.double().eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def looped(m, x):
    h = x.new_zeros(1, 2)
    for t in range(x.shape[1]):
        h = m.cell(x[:, t], h)
    return h


def make_one_step(function, *shapes):
    example = tuple(map(torch.zeros, shapes or [(1, 1, 2)]))
    return pc.load_model(Recurrent(function), example=example, step=True)


@pytest.mark.parametrize("function", [looped, lambda m, x: m.gru(x)[0].mT.tanh().squeeze()])
def test_load_model_steps_match_sequence(function):
    step, sequence = make_one_step(function), np.random.default_rng(0).normal(size=(5, 2))
    z = step.initial_state
    for x in sequence:
        z = step(np.append(z[:2], x))
    expected = Recurrent(function)(torch.tensor(sequence[None])).detach()
    np.testing.assert_allclose(z[2:], expected[0] if function is looped else expected[:, -1])


@pytest.mark.parametrize(
    ("function", "culprit"),
    [
        (lambda m, x: m.gru(m.dilated(x.mT).mT)[0], "Conv1d 'dilated'"),
        (lambda m, x: m.gru(x)[0].mean(1), "mean"),
        (lambda m, x: m.gru(x)[0].amax(1), "the output 'y'"),
        (lambda m, x: F.scaled_dot_product_attention(*[m.gru(x)[0]] * 3), "attention"),
        (lambda m, x: m.gru(x + torch.arange(x.shape[1])[:, None])[0], "add"),
        (lambda m, x: m.gru(x[:, ::2])[1], "GRU 'gru'"),
        (lambda m, x: m.decoder(x, m.gru(x)[1])[0], "'decoder'.* starts from the result"),
    ],
)
def test_load_model_rejects_step_of_non_recurrent_memory(function, culprit):
    with pytest.raises(pc.PolycastError, match=culprit):
        make_one_step(function)


def test_load_model_steps_inputs_with_and_without_time_axis():
    shapes = (1, 1, 1), (1, 1, 1), (1, 2)
    assert (
        make_one_step(lambda m, u, v, c: m.gru(torch.cat([u, v], 2) * c)[0], *shapes).n_states == 2
    )
    with pytest.raises(pc.UnsupportedError, match="cumsum"):
        make_one_step(lambda m, u, v, c: m.gru(torch.cat([u, v.cumsum(1)], 2) * c)[0], *shapes)


def test_load_model_rejects_step_of_repeated_cell():
    with pytest.raises(pc.InputError, match="earlier step"):
        make_one_step(looped, (1, 3, 2))


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda: [layers.AveragePooling1D(2, 1, "same")], "AveragePooling1D .* looks along time"),
        (lambda: [layers.Flatten(), layers.Dense(1)], "flatten along time"),
    ],
)
def test_load_model_steps_declared_length(after, message):
    model = keras.Sequential([keras.Input((6, 2)), layers.GRU(2, return_sequences=True), *after()])
    with pytest.raises(pc.ModelError, match=message):
        pc.load_model(model, example=np.zeros((1, 2)), step=True)


def test_load_model_rejects_step_of_public_lstm(shared):
    with pytest.raises(pc.InputError, match=r"a convolution .* leave out step="):
        pc.load_model(shared / "models" / "guitar_lstm_torch.onnx", example=[[0]], step=True)


def test_load_model_rejects_long_sequence_after_second_step(tmp_path, monkeypatch):
    chain = keras.Input((1,)), layers.RepeatVector(200_000), layers.GRU(1)
    keras.Sequential(list(chain)).save(tmp_path / "long.keras")
    calls = []
    monkeypatch.setattr(
        "polycast.tracing.layers.recurrent.Gate.__call__",
        lambda gate, x, h: calls.append(1) or gate.from_input(x) + gate.from_hidden(h),
    )
    with pytest.raises(pc.TooLargeError, match="shorter sequence"):
        pc.load_model(tmp_path / "long.keras")
    assert len(calls) == 4

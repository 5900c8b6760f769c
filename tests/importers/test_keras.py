"""Keras models and files against Keras itself, running on PyTorch."""
# ruff: noqa: E501

import io
import json
import os
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest
import torch
from importers.autodiff import assert_same_series

import polycast as pc
from polycast.importers.keras.activations import ACTIVATIONS
from polycast.importers.keras.operations import _LIKE_ACTIVATIONS, to_snake_case

os.environ["KERAS_BACKEND"] = "torch"
import keras
from keras import layers, ops

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def built(shapes, body):
    """A Functional model with random weights; variances stay positive."""
    inputs = [keras.Input(shape) for shape in shapes]
    model, rng = (
        keras.Model(inputs if inputs[1:] else inputs[0], body(*inputs)),
        np.random.default_rng(0),
    )
    for weight in model.weights:
        values = 0.5 * rng.normal(size=weight.shape)
        weight.assign(np.exp(values) if "variance" in weight.name else values)
    return model


def chain(*parts):
    return lambda x: keras.Sequential(list(parts))(x)


def assert_like_keras(model, path):
    """Through a file, where nothing but this test compares the two."""
    model.save(path / "model.keras")
    loaded = pc.load_model(path / "model.keras")

    def function(flat):
        sizes = [int(np.prod(port.shape)) for port in loaded.inputs]
        parts = zip(flat.float().split(sizes), loaded.inputs, strict=True)
        inputs = keras.tree.pack_sequence_as(model.input, [x.reshape(p.shape) for x, p in parts])
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.cat([y.ravel() for y in keras.tree.flatten(model(inputs))])

    point = np.random.default_rng(1).normal(size=loaded.n_inputs)
    assert_same_series(loaded, function, point, order=2, tolerance=2e-4)


def shared_and_nested(a, b):
    shared, x = layers.Dense(3, "tanh"), keras.Input((3,))
    inner = keras.Model(x, [shared(x), layers.Dense(3, "sigmoid")(x)])
    other = keras.Sequential([layers.Dense(3), shared])
    first, second = inner(shared(a) + other(b))
    return [layers.Add()([first, shared(b)]), *inner(second)]


def stateful_start(x, h):
    y, *state = layers.LSTM(2, return_sequences=True, return_state=True)(
        x, initial_state=[h, h * h]
    )
    return layers.Bidirectional(layers.GRU(2, return_state=True), None)(y, initial_state=state)


def merged(a, b):
    kinds = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum")
    row = layers.Dense(3, "tanh")(b)
    return [getattr(layers, kind)()([a, row]) for kind in kinds] + [
        layers.Concatenate(1)([a, layers.RepeatVector(2)(row)]),
        layers.Dot((2, 1), normalize=True)([a, row]), layers.Dot(1)([b, row]), layers.Dot(1)([a, a]),
    ]  # fmt: skip


def operations(x):
    y = ops.sin(x[:, 1:, ::2]) * 2 - ops.exp(-x[..., :1, :2]) / (1 + x[:, 0, None, :2] ** 2)
    return [
        y, ops.sum(y * y, axis=(1, 2)), ops.mean(y, 1, keepdims=True), ops.max(x, -1), ops.std(x, 1),
        ops.concatenate([x, ops.flip(x, 1)], 2) @ np.ones((8, 1), "float32"), ops.clip(x, -0.3, 0.6),
        ops.reshape(ops.transpose(x, (0, 2, 1)), (-1, 6)), *ops.split(x, 2, -1), ops.tile(x, (1, 2, 1)),
        ops.where(x > 0, ops.erf(x), ops.rsqrt(1 + x * x)), ops.einsum("bij,bkj->bik", x, x),
        ops.stack([ops.squeeze(ops.expand_dims(x, 1), 1), x], 1), ops.cast(x > 0, "float32") * x,
        ops.take(x, np.array([2, 0]), 1), ops.roll(x, 1, 2), ops.repeat(x, 2, 1), ops.cumsum(x, 1),
        ops.swapaxes(x, 1, 2), ops.moveaxis(x, 1, 2), ops.abs(x), ops.min(x, 1), ops.prod(x, 2),
        ops.var(x, 2), keras.activations.relu(x, 0.1),
        *(getattr(ops, to_snake_case(kind))(x) for kind in _LIKE_ACTIVATIONS.split()),
    ]  # fmt: skip


MODELS = {
    "activations": ([(3,)], lambda x: [
        layers.Dense(4, name)(x) for name in (*sorted(ACTIVATIONS.keys() - {"keras2_hard_sigmoid"}), ops.tanh, ops.gelu, ops.leaky_relu)
    ]),
    "activation layers": ([(2, 3)], lambda x: [
        layers.ReLU(0.9, 0.1, 0.3)(x), layers.ReLU(0.5)(x), layers.LeakyReLU()(x), layers.ELU(0.7)(x),
        layers.PReLU(shared_axes=[1])(x), layers.Softmax([1, 2])(x), layers.Activation("gelu")(x),
        layers.Dense(2, layers.LeakyReLU(0.1), use_bias=False)(x), layers.Dropout(0.5)(x),
        layers.EinsumDense("abc,cde->abde", (2, 3, 2), "tanh", "d")(x),
        layers.EinsumDense("ab...,bc->ac...", (4,), "tanh", "c")(x),
    ]),
    "normalisation": ([(3, 4)], lambda x: [
        layers.BatchNormalization()(x), layers.BatchNormalization(1, scale=False)(x),
        layers.LayerNormalization()(x), layers.LayerNormalization(1, center=False)(x),
        layers.LayerNormalization(rms_scaling=True)(x), layers.RMSNormalization([1, 2])(x),
        layers.GroupNormalization(2)(x), layers.GroupNormalization(-1, axis=1)(x),
        layers.UnitNormalization()(x), layers.Normalization(1)(x), layers.Rescaling(2.0, -1)(x),
        layers.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1], invert=True)(x),
        layers.Normalization(None, mean=1.0, variance=4.0)(x),
    ]),
    "one dimension": ([(7, 2)], lambda x: [
        layers.Conv1D(3, 3, padding="causal", dilation_rate=2, activation="softmax")(x),
        layers.Conv1D(4, 2, 2, "same", groups=2, activation="tanh")(x),
        layers.SeparableConv1D(2, 3, depth_multiplier=2)(x), layers.MaxPooling1D(3, 2, "same")(x),
        chain(layers.ZeroPadding1D((1, 2)), layers.Cropping1D((2, 0)), layers.UpSampling1D())(x),
        layers.GlobalMaxPooling1D(keepdims=True)(x), layers.Permute((2, 1))(x),
        *(layers.Conv1DTranspose(1, kernel, stride, padding, output_padding=extra)(x)
          for kernel, stride, extra in [(3, 2, None), (4, 3, None), (2, 4, None), (3, 3, 1), (4, 2, 1)]
          for padding in ("valid", "same")),
    ]),
    "two dimensions": ([(5, 4, 2)], lambda x: [
        chain(layers.Conv2D(3, (2, 3), (2, 1), "same", activation="tanh"), layers.MaxPooling2D(),
              layers.Flatten(), layers.Dense(2, "softmax"))(x),
        chain(layers.Conv2D(2, 2, data_format="channels_first"), layers.Flatten("channels_first"))(x),
        layers.DepthwiseConv2D(2, depth_multiplier=3)(x), layers.AveragePooling2D(2, 2, "same")(x),
        layers.Conv2DTranspose(3, (2, 3), (2, 1), "same")(x), layers.GlobalAveragePooling2D()(x),
        chain(layers.ZeroPadding2D(((1, 0), (0, 2))), layers.Cropping2D(1), layers.UpSampling2D((1, 2)))(x),
        chain(layers.Reshape((5, 2, 2, 2)), layers.Conv3D(2, 2, activation="elu"))(x),
    ]),
    "recurrent": ([(3, 2)], lambda x: [
        layers.SimpleRNN(2, return_sequences=True, go_backwards=True)(x), layers.GRU(3, dropout=0.5)(x),
        layers.GRU(2, reset_after=False, recurrent_activation="hard_sigmoid")(x),
        layers.LSTM(2, "softsign", use_bias=False, go_backwards=True)(x),
        layers.RNN([layers.LSTMCell(3), layers.GRUCell(2)])(x), layers.RNN(layers.SimpleRNNCell(2))(x),
        layers.Bidirectional(layers.LSTM(2, return_sequences=True))(x),
        layers.Bidirectional(layers.SimpleRNN(2), "mul")(x), layers.TimeDistributed(layers.Dense(2))(x),
    ]),
    "initial states": ([(3, 2), (2,)], stateful_start),
    "attention": ([(3, 4), (2, 4)], lambda a, b: [
        *layers.MultiHeadAttention(2, 3, 2)(a, b, return_attention_scores=True),
        layers.MultiHeadAttention(2, 2, use_bias=False)(a, a, key=a * a, use_causal_mask=True),
        layers.Attention(use_scale=True)([a, b]),
    ]),
    "merging": ([(2, 3), (3,)], merged),
    "shared and nested": ([(3,), (3,)], shared_and_nested),
    "operations": ([(3, 4)], operations),
}  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_taylor_matches_autodiff(name, tmp_path, monkeypatch):
    # PyTorch's own hard sigmoid has no second derivative.
    monkeypatch.setattr(torch.nn.functional, "hardsigmoid", lambda x: (x / 6 + 0.5).clamp(0, 1))
    assert_like_keras(built(*MODELS[name]), tmp_path)


@pytest.mark.parametrize("name", ["reformer_tanh", "omlt_sigmoid_softplus"])
def test_load_model_matches_keras_on_public_files(name, shared):
    path = shared / "models" / f"{name}.keras"
    original, model = keras.saving.load_model(path, compile=False), pc.load_model(path)
    point = np.full(model.n_inputs, 0.3)
    assert_same_series(model, lambda x: original(x[None].float())[0], point, tolerance=1e-4)


def test_load_model_reads_dict_ports_and_embedding():
    x, word = keras.Input((2,), name="x"), keras.Input((1,), dtype="int32", name="word")
    hidden = layers.Dense(3, "tanh", name="hidden")(x) * layers.Embedding(5, 3)(word)[:, 0]
    model = keras.Model({"x": x, "word": word}, {"b": layers.Dense(1)(hidden), "a": hidden})
    point = np.array([[0.3, -1.0]])
    expected = model({"x": point, "word": np.array([[3]])})["b"].detach()
    loaded = pc.load_model(model, fixed={"word": 3}, outputs="b")
    np.testing.assert_allclose(loaded(point), expected, atol=1e-6)
    assert pc.load_model(model, fixed={"word": 3}, outputs="hidden").n_outputs == 3


def test_load_model_steps_open_length_sequence():
    model = keras.Sequential([keras.Input((None, 2)), layers.GRU(3), layers.Dense(1)])
    sequence, step = np.random.default_rng(0).normal(size=(4, 2)), pc.load_model(model, step=True)
    z = np.zeros(3)
    for x in sequence:
        z = step(np.append(z[:3], x))
    np.testing.assert_allclose(z[3], model(sequence[None]).item(), atol=1e-6)
    np.testing.assert_allclose(pc.load_model(model, example=sequence)(sequence.ravel()), z[3:])


def test_load_model_ignores_build_batch_size():
    model = keras.Sequential([layers.Dense(1)])
    model(np.zeros((32, 2)))
    assert pc.load_model(model).n_inputs == 2


def test_load_model_rejects_exponential_call_count(read_members, tmp_path):
    config = json.loads(read_members["config.json"])
    for _ in range(40):
        inner = config | {"inbound_nodes": [{}, {}]}
        config = {"module": "keras", "class_name": "Functional", "config": {"layers": [inner]}}
    with pytest.raises(pc.TooLargeError, match="100,000"):
        pc.load_model(write_file(read_members | {"config.json": json.dumps(config)}, tmp_path))


@pytest.mark.parametrize("dtype", ["bfloat16", "mixed_float16", "float64"])
def test_load_model_reads_other_float_types(dtype):
    model = keras.Sequential(
        [keras.Input((2,), dtype=dtype.removeprefix("mixed_")), layers.Dense(3, dtype=dtype)]
    )
    kernel = model.weights[0].value.detach().double()
    np.testing.assert_array_equal(pc.load_model(model)(np.eye(2)), kernel)


class Doubling(layers.Layer):
    def call(self, x):
        return 2 * x


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (chain(layers.Lambda(lambda x: x), Doubling(), layers.Masking()),
         "Lambda .*, Doubling .*, Masking .* never runs"),
        (lambda x: layers.Dropout(0.5)(x, training=True), "Dropout .* training=True"),
        (layers.Dense(2, lambda x: x), "activation"),
        (layers.Dense(2, "sparsemax"), "sparsemax"),
        (lambda x: layers.MultiHeadAttention(1, 2, sliding_window=1)(x, x), "sliding_window=1"),
        (lambda x: layers.GRU(2)(x, mask=x[..., 0] > 0), "mask"),
        (layers.Embedding(4, 2), "Hold that input constant"),
    ],
)  # fmt: skip
def test_load_model_rejects_unsupported_source(body, message):
    with pytest.raises(pc.UnsupportedError, match=message):
        pc.load_model(built([(3, 2)], body))


def test_load_model_rejects_quantized_subclassed_and_unbuilt_models():
    class Custom(keras.Model):
        def call(self, x):
            return x

    quantised, custom = keras.Sequential([keras.Input((2,)), layers.Dense(2)]), Custom()
    quantised.quantize("int8")
    custom(np.ones((1, 2)))
    for model, message in [(quantised, "quantised"), (custom, "subclassed"), (Custom(), "built")]:
        with pytest.raises(pc.ModelError, match=message):
            pc.load_model(model)


@pytest.fixture(scope="module")
def read_members(tmp_path_factory):
    """The members of a small file that also has an output with a Lambda."""
    path = tmp_path_factory.mktemp("keras") / "model.keras"
    body = chain(
        layers.Conv1D(2, 2, padding="same"), layers.BatchNormalization(), layers.MaxPooling1D(),
        layers.Bidirectional(layers.GRU(2)), layers.Reshape((2, 2)), layers.Dense(2, "tanh"),
    )  # fmt: skip
    stored_code = layers.Lambda(lambda x: x + 1)
    built([(4, 2)], lambda x: {"y": body(x)[:, 0] * 2, "code": stored_code(x)}).save(path)
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_file(read_members, directory):
    with zipfile.ZipFile(directory / "changed.keras", "w") as archive:
        for name, content in read_members.items():
            archive.writestr(name, content)
    return directory / "changed.keras"


def test_load_model_reads_file_without_keras_or_lambda(read_members, tmp_path):
    script = (
        "import sys, polycast; polycast.load_model(sys.argv[1], outputs='y');"
        "print({'keras', 'torch', 'jax', 'tensorflow', 'sklearn'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, write_file(read_members, tmp_path)]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    "options", [{"shape": (10**6, 10**6)}, {"shape": (2,), "external": "other.bin"}]
)
def test_load_model_rejects_external_hdf5_datasets(read_members, tmp_path, options):
    stream = io.BytesIO(read_members["model.weights.h5"])
    with h5py.File(stream, "r+") as store:
        store.create_dataset("layers/extra", dtype="f4", **options)
    with pytest.raises(pc.ModelError, match="plain array"):
        pc.load_model(write_file(read_members | {"model.weights.h5": stream.getvalue()}, tmp_path))


def test_load_model_survives_corrupted_config(read_members, tmp_path):
    def places(value):
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                if "_initializer" not in str(key):
                    yield value, key
                    yield from places(value[key])

    rng, refused = np.random.default_rng(0), 0
    junk = [None, -1, 0, 10**12, 1.5, "", "Dense", [], [[1]], [10**9], {}, True]
    for _ in range(150):
        config = json.loads(read_members["config.json"])
        every = list(places(config))
        holder, key = every[rng.integers(len(every))]
        holder[key] = junk[rng.integers(len(junk))]
        try:
            pc.load_model(
                write_file(read_members | {"config.json": json.dumps(config)}, tmp_path),
                outputs="y",
            )
        except pc.PolycastError:
            refused += 1
    assert 30 < refused < 150
    (tmp_path / "cut.keras").write_bytes(write_file(read_members, tmp_path).read_bytes()[:-100])
    with pytest.raises(pc.ModelError, match="save it again"):
        pc.load_model(tmp_path / "cut.keras")


@pytest.mark.parametrize("name", ["own", "same"])
def test_load_model_rejects_ambiguous_shared_layer(tmp_path, name):
    other, shared = layers.Dense(2, name="same"), layers.Dense(2, name=name)
    first, second, third = (built([(2,)], layer) for layer in (other, shared, shared))
    model = built([(2,)], chain(first, second, third, built([(2,)], third)))
    model.save(path := tmp_path / "model.keras")
    if name == "same":
        with pytest.raises(pc.UnsupportedError, match="its own name"):
            pc.load_model(path)
    else:
        points = np.ones((1, 2))
        np.testing.assert_allclose(pc.load_model(path)(points), model(points).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: keras.activations.relu(x, max_value=2, threshold=-1),
        lambda x: keras.activations.relu(x, 0.3, 2, -1),
        lambda x: layers.Softmax(axis=None)(x),
    ],
)
def test_load_model_follows_unusual_options_in_file(tmp_path, body):
    x, point = keras.Input((2, 2)), np.float32([[[-0.5, -3], [1, 4]]])
    (model := keras.Model(x, body(x))).save(tmp_path / "m.keras")
    actual = pc.load_model(tmp_path / "m.keras")(point.ravel())
    np.testing.assert_allclose(actual, model(point).detach().ravel(), 1e-6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: layers.Identity(dtype="int32")(x), "truncates"),
        (lambda x: layers.Dense(2, dtype="mixed_float16")(x), "computes in float16"),
        (lambda x: keras.ops.cast(keras.ops.cast(x, "bfloat16"), "float32"), "narrowing cast"),
    ],
)
def test_load_model_rejects_narrow_types_in_file(tmp_path, body, message):
    keras.Model(x := keras.Input((2,)), body(x)).save(tmp_path / "m.keras")
    with pytest.raises(pc.UnsupportedError, match=message):
        pc.load_model(tmp_path / "m.keras")


def test_load_model_follows_image_data_format(tmp_path):
    model = keras.Sequential([keras.Input((2, 2, 2)), layers.Rescaling([1, 2])])
    model.save(tmp_path / "m.keras")
    with pytest.raises(pc.UnsupportedError, match="both image data formats"):
        pc.load_model(tmp_path / "m.keras")
    assert pc.load_model(model)(np.ones(8)).tolist() == [1, 2] * 4
    keras.config.set_image_data_format("channels_first")
    try:
        assert pc.load_model(model)(np.ones(8)).tolist() == [1] * 4 + [2] * 4
    finally:
        keras.config.set_image_data_format("channels_last")


def test_load_model_rejects_replaced_call():
    model = keras.Sequential([keras.Input((2,)), layer := layers.Identity()])
    layer.call = lambda x: keras.ops.minimum(x, 5)
    with pytest.raises(pc.UnsupportedError, match="overrides the method 'call'"):
        pc.load_model(model)

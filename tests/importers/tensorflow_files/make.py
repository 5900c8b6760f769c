"""Write small Keras 2 and TFLite files with random weights, and their outputs in expected.npz.

Run it with TensorFlow 2.15, the last release that includes Keras 2:
    python make.py DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow import keras
from tensorflow.keras import layers


def build_dense():
    return keras.Sequential([
        layers.Dense(5, "hard_sigmoid", input_shape=(3,)), layers.LeakyReLU(0.1),
        layers.Dense(4, "gelu"), layers.BatchNormalization(), layers.Dropout(0.5),
        layers.Dense(4, "swish"), layers.PReLU(), layers.Dense(4, "elu"),
        layers.LayerNormalization(), layers.Dense(4, "softplus"), layers.Dense(3, "softmax"),
    ])  # fmt: skip


def build_branches():
    x, u = keras.Input((3,), name="state"), keras.Input((2,), name="control")
    inner_input = keras.Input((3,))
    hidden = layers.BatchNormalization()(layers.Dense(4, "tanh")(inner_input))
    inner = keras.Model(inner_input, layers.Dense(3)(hidden))
    shared = keras.Sequential([layers.Dense(3, "sigmoid")])
    joined = layers.Concatenate()([shared(inner(x)), shared(x), u])
    y = layers.Add()([inner(layers.Dense(3, "relu")(joined)), x])
    return keras.Model([x, u], [y, layers.Dense(1, "selu")(y) * 2.0 - u[:, :1]])


def build_image():
    return keras.Sequential([
        keras.Input((6, 5, 2)), layers.Conv2D(3, 3, padding="same", activation="relu6"),
        layers.ZeroPadding2D(1), layers.DepthwiseConv2D(2, 2, depth_multiplier=2),
        layers.Conv2DTranspose(2, 3, 2, "same"), layers.MaxPooling2D(2, 1),
        layers.AveragePooling2D(3, 2, "same"), layers.Conv2D(2, 2, dilation_rate=2),
        layers.GlobalAveragePooling2D(), layers.Dense(2),
    ])  # fmt: skip


def build_sequence():
    return keras.Sequential([
        keras.Input((3, 2), batch_size=1), layers.Conv1D(2, 2, padding="causal"),
        layers.LSTM(2, recurrent_activation="hard_sigmoid", return_sequences=True, unroll=True),
        layers.Bidirectional(layers.GRU(2, return_sequences=True, unroll=True)),
        layers.TimeDistributed(layers.Dense(2)), layers.SimpleRNN(2, unroll=True),
    ])  # fmt: skip


def convert_to_tflite(model, half):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if half:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_types = [tf.float16]
    return converter.convert()


def main(directory):
    rng, expected = np.random.default_rng(0), {}
    for build in (build_dense, build_branches, build_image, build_sequence):
        name, model = build.__name__.removeprefix("build_"), build()
        for weight in model.weights:
            values = rng.normal(0, 0.7, weight.shape)
            weight.assign(np.exp(values) if "variance" in weight.name else values)
        model.save(directory / f"{name}.h5")
        if name in ("dense", "sequence"):
            model.save(directory / f"{name}.keras")
        (directory / f"{name}.tflite").write_bytes(convert_to_tflite(model, name == "image"))
        inputs = [[rng.normal(size=(1, *x.shape[1:])) for x in model.inputs] for _ in range(4)]
        for side, rows in (("x", inputs), ("y", [tf.nest.flatten(model(x)) for x in inputs])):
            expected[f"{name}_{side}"] = [np.concatenate(row, axis=None) for row in rows]
    np.savez(directory / "expected.npz", **expected)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

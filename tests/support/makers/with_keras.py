"""Each of Keras's three files, and the values of the variables after Keras has loaded it."""

import os
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def build(keras, dtype):
    layers = [
        keras.layers.Dense(4, name="dense", bias_initializer="normal"),
        keras.layers.BatchNormalization(name="batch_normalization", gamma_initializer="normal"),
        keras.layers.Dense(2, name="dense_1", dtype=dtype),
    ]
    return keras.Sequential([keras.Input((3,)), *layers], name="tiny")


def by_position(model):
    return {
        f"layers.{layer.name}.vars.{number}": np.asarray(variable)
        for layer in model.layers
        for number, variable in enumerate(layer.weights)
    }


def make(folder):
    import keras

    keras.utils.set_random_seed(0)
    build(keras, "bfloat16").save(folder / "archive.keras")
    loaded = keras.models.load_model(folder / "archive.keras")
    save_file(by_position(loaded), folder / "archive.expected")

    build(keras, "float16").save_weights(folder / "keras3.weights.h5")
    (loaded := build(keras, "float16")).load_weights(folder / "keras3.weights.h5")
    save_file(by_position(loaded), folder / "keras3.expected")

    build(keras, "float32").save(folder / "keras2.h5")
    loaded = keras.models.load_model(folder / "keras2.h5")
    by_path = {
        f"model_weights.{layer.name}.tiny.{layer.name}.{variable.name}": np.asarray(variable)
        for layer in loaded.layers
        for variable in layer.weights
    }
    save_file(by_path, folder / "keras2.expected")


if __name__ == "__main__":
    os.environ["KERAS_BACKEND"] = "jax"
    make(Path(sys.argv[1]))

"""Small Keras models, and the same arithmetic in PyTorch as their oracle.

Inputs are drawn as PyTorch tensors and kept on the CPU. TensorFlow copies them to its own device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autograder.checking import Draw, expect, fail
from autograder.checking.compare import describe, sentence
from autograder.lessons.gradient_tape.mistakes import IN_TRAINING_MODE, NOT_IN_TRAINING_MODE
from autograder.lessons.gradient_tape.state import is_watched, tape_is_open
from autograder.tensorflow_setup import keras, tf

Weights = dict[str, Tensor]


def normal(draw: Draw, *shape: int) -> Tensor:
    return draw.normal(*shape).cpu()


def to_tf(tensor: Tensor) -> Any:
    return tf.constant(tensor.detach().numpy())


def to_torch(value: Any, what: str = "the result") -> Tensor:
    """`value` must be a TensorFlow tensor or a variable. No contract names a dtype, so only its values count."""
    if not isinstance(value, tf.Tensor | tf.Variable | keras.Variable):
        advice = " Is a `return` missing?" if value is None and what == "the result" else ""
        kind = {Tensor: "a PyTorch tensor", np.ndarray: "a NumPy array"}.get(type(value)) or describe(value)
        fail(f"{sentence(what)} is {kind}; it should be a TensorFlow tensor.{advice}")
    return torch.from_numpy(np.array(value.numpy())).float()


def items(value: object, count: int, what: str = "the result") -> list[Any]:
    """`value` must be a list or a tuple of `count` things."""
    if not isinstance(value, list | tuple):
        kind = "one tensor" if isinstance(value, tf.Tensor) else describe(value)
        fail(f"{sentence(what)} is {kind}; it should be a list or tuple of {count} items.")
    expect(len(value) == count, f"The length of {what} is {len(value)}; it should be {count}.")
    return list(value)


def gradients_of(loss: Callable[[Weights], Tensor], weights: Weights) -> Weights:
    leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    found = torch.autograd.grad(loss(leaves), list(leaves.values()), materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def sgd(weights: Weights, loss: Callable[[Weights], Tensor], rate: float) -> Weights:
    return {name: weights[name] - rate * gradient for name, gradient in gradients_of(loss, weights).items()}


def weights_of(model: Any) -> Weights:
    return {f"{layer.name}/{variable.name}": to_torch(variable) for layer in model.layers for variable in layer.weights}


def draw_dense(draw: Draw, name: str, inputs: int, outputs: int) -> Weights:
    return {f"{name}/kernel": 0.6 * normal(draw, inputs, outputs), f"{name}/bias": 0.3 * normal(draw, outputs)}


def draw_norm(draw: Draw, name: str, size: int) -> Weights:
    """The moving statistics are far from any batch's, so the two modes give different outputs."""
    ranges = {"gamma": (0.7, 1.3), "beta": (-0.3, 0.3), "moving_mean": (0.8, 1.2), "moving_variance": (2.0, 3.0)}
    return {f"{name}/{key}": draw.uniform(size, low=low, high=high).cpu() for key, (low, high) in ranges.items()}


def _given(weights: Weights, name: str) -> Callable[..., np.ndarray]:
    return lambda shape, dtype=None: weights[name].numpy().copy()


def dense_layer(weights: Weights, name: str, activation: str | None = None, **options: Any) -> Any:
    return keras.layers.Dense(
        weights[f"{name}/kernel"].shape[1],
        activation,
        use_bias=f"{name}/bias" in weights,
        kernel_initializer=_given(weights, f"{name}/kernel"),
        bias_initializer=_given(weights, f"{name}/bias"),
        name=name,
        **options,
    )


def norm_layer(weights: Weights, name: str, **options: Any) -> Any:
    keys = ("gamma", "beta", "moving_mean", "moving_variance")
    initializers = {f"{key}_initializer": _given(weights, f"{name}/{key}") for key in keys}
    return keras.layers.BatchNormalization(name=name, **initializers, **options)


def dense(weights: Weights, name: str, x: Tensor) -> Tensor:
    return x @ weights[f"{name}/kernel"] + weights.get(f"{name}/bias", 0.0)


def norm(weights: Weights, name: str, x: Tensor, training: bool, epsilon: float = 1e-3) -> Tensor:
    mean, variance = weights[f"{name}/moving_mean"], weights[f"{name}/moving_variance"]
    if training:
        mean, variance = x.mean(0), x.var(0, correction=0)
    return weights[f"{name}/gamma"] * (x - mean) / (variance + epsilon).sqrt() + weights[f"{name}/beta"]


@dataclass(frozen=True)
class Call:
    """How Python once ran the model. Under `tf.function` there is one for each trace."""

    training: bool
    eager: bool
    on_tape: bool
    input_watched: bool


class Probe(keras.layers.Layer):
    """A model's first layer. It notes each call and changes no value."""

    def __init__(self, calls: list[Call]) -> None:
        super().__init__(name="probe")
        self.note = calls.append  # Keras would replace the list itself by a tracked copy.

    def build(self, input_shape: tuple) -> None:
        pass

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape

    def call(self, x: Any, training: bool | None = None) -> Any:
        # A real operation, like any preprocessing: a tape that starts to watch `x` later has missed it.
        x = x * 1.0
        self.note(Call(bool(training), tf.executing_eagerly(), tape_is_open(), is_watched(x)))
        return x


class OutputPenalty(keras.layers.Layer):
    """Keras versions differ in how they scale an `activity_regularizer`, so this layer adds its own loss."""

    STRENGTH = 0.2

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape

    def call(self, x: Any) -> Any:
        self.add_loss(self.STRENGTH * tf.reduce_mean(tf.square(x)))
        return x


def sequential(features: int, layers: Sequence[Any], calls: list[Call]) -> Any:
    return keras.Sequential([keras.Input((features,)), Probe(calls), *layers])


def expect_mode(calls: Sequence[Call], training: bool, what: str = "the model") -> None:
    expect(calls, f"Your code never called {what}.")
    if any(call.training != training for call in calls):
        if training:
            fail(f"{sentence(what)} was called without `training=True`.", NOT_IN_TRAINING_MODE)
        fail(f"{sentence(what)} was called with `training=True`.", IN_TRAINING_MODE)


class TwoLayers:
    """Dense, tanh, Dense. Its layers' names start with `prefix`."""

    def __init__(self, draw: Draw, inputs: int, outputs: int, prefix: str = "") -> None:
        self.inputs, self.hidden, self.last = inputs, f"{prefix}hidden", f"{prefix}last"
        self.weights = draw_dense(draw, self.hidden, inputs, 4) | draw_dense(draw, self.last, 4, outputs)
        self.calls: list[Call] = []

    def in_keras(self, *after: Any) -> Any:
        layers = [dense_layer(self.weights, self.hidden, "tanh"), dense_layer(self.weights, self.last), *after]
        return sequential(self.inputs, layers, self.calls)

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        return dense(weights, self.last, dense(weights, self.hidden, x).tanh())


def far_apart(first: Tensor | Weights, second: Tensor | Weights, gap: float = 0.02) -> bool:
    """Cases draw again until the right result and the mistakes' results are this far from each other."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return bool(((first - second).abs() > gap * (1 + 0.1 * second.abs())).any())
    assert isinstance(first, dict) and isinstance(second, dict)
    return any(far_apart(first[name], second[name], gap) for name in first)

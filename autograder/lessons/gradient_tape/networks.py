"""Small Keras models, and the same arithmetic in PyTorch as their oracle.

Inputs are drawn as PyTorch tensors and kept on the CPU. TensorFlow copies them to its own device.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from autograder.checking import Draw, expect, fail, matches
from autograder.checking.compare import describe, sentence
from autograder.lessons.gradient_tape.mistakes import (
    FROZEN_LAYER_TRAINS,
    IN_TRAINING_MODE,
    LEFT_TENSORFLOW,
    LOSS_NOT_SCALAR,
    MODEL_CHANGED,
    NO_UPDATE,
    NOT_IN_TRAINING_MODE,
    OPTIMIZER_NOT_USED,
    SEVERAL_UPDATES,
    THAWED,
)
from autograder.lessons.gradient_tape.state import is_watched, tape_is_open
from autograder.tensorflow_setup import keras, tf

Weights = dict[str, Tensor]
Trait = Literal["frozen", "batch_norm", "dropout", "penalties"]


def normal(draw: Draw, *shape: int) -> Tensor:
    return draw.normal(*shape).cpu()


def to_tf(tensor: Tensor) -> Any:
    return tf.constant(tensor.detach().numpy())


def to_torch(value: Any, what: str = "the result") -> Tensor:
    """`value` must be a TensorFlow tensor or a variable. No contract names a dtype, so only its values count."""
    if not isinstance(value, tf.Tensor | tf.Variable | keras.Variable):
        advice = " Is a `return` missing?" if value is None and what == "the result" else ""
        kind = {Tensor: "a PyTorch tensor", np.ndarray: "a NumPy array"}.get(type(value)) or describe(value)
        mistake = LEFT_TENSORFLOW if isinstance(value, np.ndarray | np.floating | float) else None
        fail(f"{sentence(what)} is {kind}; it should be a TensorFlow tensor.{advice}", mistake)
    return torch.from_numpy(np.array(value.numpy())).float()


def to_loss(value: Any, what: str) -> Tensor:
    loss = to_torch(value, what)
    expect(not loss.dim(), f"{sentence(what)} has shape {tuple(loss.shape)}; it should have shape ().", LOSS_NOT_SCALAR)
    return loss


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
    x: Any


def note_calls(layer: Any, calls: list[Call]) -> None:
    """For a model's first layer. It changes no value."""
    own_call = layer.call

    def call(inputs: Any, training: bool | None = None, **options: Any) -> Any:
        # A real operation, like any preprocessing: a tape that starts to watch `x` later has missed it.
        x = inputs * 1.0
        calls.append(Call(bool(training), tf.executing_eagerly(), tape_is_open(), is_watched(x), x))
        return own_call(x, training=training, **options)

    layer.call = call


class OutputPenalty(keras.layers.Layer):
    """Keras versions differ in how they scale an `activity_regularizer`, so this layer adds its own loss."""

    STRENGTH = 0.2

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape

    def call(self, x: Any) -> Any:
        self.add_loss(self.STRENGTH * tf.reduce_mean(tf.square(x)))
        return x


class SteadyDropout(keras.layers.Layer):
    """Always drops the same features. So the mode matters, but the number of calls does not."""

    def __init__(self, factors: Tensor) -> None:
        super().__init__(name="dropout")
        self.factors = factors.numpy()

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape

    def call(self, x: Any, training: bool | None = None) -> Any:
        return x * self.factors if training else x


class Scale(keras.layers.Layer):
    """One weight for each feature. It is much quicker to trace than a Dense layer."""

    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__(name=name)
        key = f"{name}/scale"
        self.scale = self.add_weight(shape=tuple(weights[key].shape), initializer=_given(weights, key), name="scale")

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape

    def call(self, x: Any) -> Any:
        return x * self.scale


class QuickMean(keras.metrics.Mean):
    """Adds one number with a few operations. Keras's own way, for any shapes, is slow to run and to trace."""

    @tf.autograph.experimental.do_not_convert
    def update_state(self, values: Any, sample_weight: Any = None) -> None:
        parts = values, 1.0 if sample_weight is None else sample_weight
        if all(isinstance(one, int | float) or (isinstance(one, tf.Tensor) and one.shape.rank == 0) for one in parts):
            value, weight = (tf.cast(one, tf.float32) if tf.is_tensor(one) else float(one) for one in parts)
            self.total.value.assign_add(value * weight, read_value=False)
            self.count.value.assign_add(weight, read_value=False)
        else:
            super().update_state(values, sample_weight)


def sequential(features: int, layers: Sequence[Any], calls: list[Call]) -> Any:
    note_calls(layers[0], calls)
    return keras.Sequential([keras.Input((features,)), *layers])


def expect_mode(calls: Sequence[Call], training: bool, what: str = "the model") -> None:
    expect(calls, f"Your code never called {what}.")
    if any(call.training != training for call in calls):
        if training:
            fail(f"{sentence(what)} was called without `training=True`.", NOT_IN_TRAINING_MODE)
        fail(f"{sentence(what)} was called with `training=True`.", IN_TRAINING_MODE)


def expect_updates(optimizer: Any, count: int, moved: bool, what: str = "the model") -> None:
    """After `count` calls of a step that makes one update."""
    expect(moved, f"{sentence(what)} is as it was.", NO_UPDATE)
    made = int(optimizer.iterations.numpy())
    evidence = f"The optimizer of {what} has counted {made} updates; it should have counted {count}."
    expect(made == count, evidence, SEVERAL_UPDATES if made > count else None if made else OPTIMIZER_NOT_USED)


class Network:
    """With no traits it is Dense, tanh, Dense. `outputs` is a size, or a name and a size for each of several heads."""

    MOMENTUM, ON_KERNEL, ON_BIAS = 0.75, 0.1, 0.9

    def __init__(
        self, draw: Draw, inputs: int, outputs: int | Mapping[str, int], traits: Collection[Trait] = ()
    ) -> None:
        self.inputs, self.traits, width = inputs, traits, draw.size(3, 6)
        self.heads = {"last": outputs} if isinstance(outputs, int) else outputs
        self.weights = draw_norm(draw, "norm", inputs) if "batch_norm" in traits else {}
        self.weights |= draw_dense(draw, "hidden", inputs, width)
        if "frozen" in traits:
            self.weights["frozen/scale"] = draw.uniform(width, low=0.6, high=1.4).cpu()
        for name, size in self.heads.items():
            self.weights |= draw_dense(draw, name, width, size)
        self.trainable = [name for name in self.weights if not name.startswith(("frozen/", "norm/moving"))]
        self.kept = (torch.arange(width) % 4 != 1) / 0.75
        self.calls: list[Call] = []

    def in_keras(self, *axes: int) -> Any:
        """`axes` are the sizes that a sample has before its features."""
        weights, traits, l2 = self.weights, self.traits, keras.regularizers.L2
        penalties = {"kernel_regularizer": l2(self.ON_KERNEL), "bias_regularizer": l2(self.ON_BIAS)}
        layers = [norm_layer(weights, "norm", momentum=self.MOMENTUM)] if "batch_norm" in traits else []
        layers += [dense_layer(weights, "hidden", "tanh", **(penalties if "penalties" in traits else {}))]
        layers += [Scale(weights, "frozen")] if "frozen" in traits else []
        layers += [SteadyDropout(self.kept)] if "dropout" in traits else []
        layers += [OutputPenalty()] if "penalties" in traits else []
        note_calls(layers[0], self.calls)
        x = hidden = keras.Input((*axes, self.inputs))
        for layer in layers:
            hidden = layer(hidden)
        outputs = [dense_layer(weights, name)(hidden) for name in self.heads]
        model = keras.Model(x, outputs if len(outputs) > 1 else outputs[0])
        if "frozen" in traits:
            model.get_layer("frozen").trainable = False  # After it is built, as in fine-tuning.
        return model

    def features(self, weights: Weights, x: Tensor, training: bool) -> Tensor:
        x = norm(weights, "norm", x, training) if "batch_norm" in self.traits else x
        x = dense(weights, "hidden", x).tanh() * weights.get("frozen/scale", 1.0)
        return x * self.kept if training and "dropout" in self.traits else x

    def __call__(self, weights: Weights, x: Tensor, training: bool = False, head: str = "last") -> Tensor:
        return dense(weights, head, self.features(weights, x, training))

    def penalties(self, weights: Weights, x: Tensor, training: bool) -> Tensor:
        """What the trait "penalties" puts in `model.losses`: two on weights, and then one on a layer's output."""
        on_kernel = self.ON_KERNEL * weights["hidden/kernel"].square().sum()
        on_bias = self.ON_BIAS * weights["hidden/bias"].square().sum()
        on_output = OutputPenalty.STRENGTH * self.features(weights, x, training).square().mean()
        return torch.stack([on_kernel, on_bias, on_output])

    def trained(self, loss: Callable[[Weights], Tensor], rate: float) -> Weights:
        """The trainable weights after one step of SGD."""
        gradients = gradients_of(loss, self.weights)
        return {name: self.weights[name] - rate * gradients[name] for name in self.trainable}

    def trained_in(self, model: Any, optimizer: Any) -> Weights:
        """The trainable weights of `model`, which should have had one update."""
        after = weights_of(model)
        found = {name: after[name] for name in self.trainable}
        expect_updates(optimizer, 1, any(not torch.equal(found[name], self.weights[name]) for name in found))
        self.expect_same_flags(model)
        is_still = matches(after.get("frozen/scale"), self.weights.get("frozen/scale"), 0)
        expect(is_still, "One layer has `trainable = False`, and its weight has moved.", FROZEN_LAYER_TRAINS)
        return found

    def expect_same_flags(self, model: Any) -> None:
        now = len(model.trainable_variables)
        expect(now >= len(self.trainable), "A layer of the model was trainable, and now is not.", MODEL_CHANGED)
        expect(now == len(self.trainable), "One layer of the model was frozen, and now is not.", THAWED)

    def expect_same_weights(self, model: Any, what: str) -> None:
        expect(matches(weights_of(model), self.weights, 0), f"The weights of {what} have changed.", MODEL_CHANGED)


def network(draw: Draw, inputs: int, outputs: int | Mapping[str, int], *, without: Collection[Trait] = ()) -> Network:
    """It has every trait in an awkward case, but for those that the exercise's contract rules out."""
    return Network(draw, inputs, outputs, [one for one in get_args(Trait) if draw.awkward and one not in without])

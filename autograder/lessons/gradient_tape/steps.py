"""The traced training step and validation step. Every new batch size costs a trace, so there are few."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from autograder.checking import Answer, Draw, Mistake, OneOf, expect, expect_close, fail, matches
from autograder.checking.compare import describe
from autograder.lessons.gradient_tape import networks as nets
from autograder.lessons.gradient_tape.exercise import TapeExercise
from autograder.lessons.gradient_tape.mistakes import ARGUMENTS_SWAPPED, MODEL_CHANGED, NO_UPDATE, NOT_TRACED
from autograder.lessons.gradient_tape.networks import Weights, normal, to_tf, to_torch, weights_of
from autograder.lessons.gradient_tape.step_mistakes import (
    ACCURACY_OF_CLASSES,
    METRIC_MULTIPLIED,
    METRIC_NOT_UPDATED,
    METRIC_NOT_WEIGHTED,
    METRIC_RESET_IN_STEP,
    METRIC_WITHOUT_PENALTIES,
    PENALTIES_LEFT_OUT,
    PENALTIES_OFF_THE_TAPE,
    PENALTIES_TOO_EARLY,
    STEP_ERRORS,
    WRONG_MODEL,
)
from autograder.tensorflow_setup import keras, tf

make_train_step = TapeExercise(
    "make_train_step",
    errors=STEP_ERRORS,
    hints=[
        "Define `step(x, y)` inside `make_train_step`, put `@tf.function` on it, and return it without calling it.",
        "Inside the tape: call the model in training mode, compute the loss, then add the sum of `model.losses`.",
        "After the tape: get the gradients for `model.trainable_variables`, apply them, and update the metric with "
        "`sample_weight` set to the batch size.",
    ],
)
make_val_step = TapeExercise(
    "make_val_step",
    errors=STEP_ERRORS,
    hints=[
        "Start from the shape of your training step. No weight changes here, so you need no tape and no optimizer.",
        "Call the model once, in inference mode, and keep its output. Both metrics need it.",
        "The loss metric takes one number and a `sample_weight`. The accuracy metric takes the labels and the output.",
    ],
)

_L2, _ACTIVITY, _MOMENTUM = 0.1, nets.OutputPenalty.STRENGTH, 0.75
# What a metric already holds when the step first runs. With it, one batch shows how the step weights its loss.
_EARLIER_LOSS, _EARLIER_SAMPLES = 30.0, 3


class _Penalised:
    """Batch normalisation, then a Dense layer with a penalty on its kernel and another on its output."""

    def __init__(self, draw: Draw) -> None:
        self.features, self.outputs = draw.sizes(2, low=3, high=5)
        self.weights = nets.draw_norm(draw, "norm", self.features)
        self.weights |= nets.draw_dense(draw, "dense", self.features, self.outputs)
        self.calls: list[nets.Call] = []
        layers = [
            nets.norm_layer(self.weights, "norm", momentum=_MOMENTUM),
            nets.dense_layer(self.weights, "dense", kernel_regularizer=keras.regularizers.L2(_L2)),
            nets.OutputPenalty(),
        ]
        self.model = nets.sequential(self.features, layers, self.calls)

    def output(self, weights: Weights, x: Tensor, training: bool) -> Tensor:
        return nets.dense(weights, "dense", nets.norm(weights, "norm", x, training))

    def penalties(self, weights: Weights, output: Tensor, slip: Mistake | None) -> Tensor | float:
        if slip is PENALTIES_LEFT_OUT:
            return 0.0
        on_kernel = _L2 * weights["dense/kernel"].square().sum()
        total = on_kernel if slip is PENALTIES_TOO_EARLY else on_kernel + _ACTIVITY * output.square().mean()
        return total.detach() if slip is PENALTIES_OFF_THE_TAPE else total


@tf.autograph.experimental.do_not_convert
def _lopsided(y_true: Any, y_pred: Any) -> Any:
    """A squared error that is not symmetric, so that swapped arguments show. It is also quick to trace."""
    return tf.reduce_mean(tf.square(y_true - 0.5 * y_pred))


def _lopsided_oracle(y: Tensor, output: Tensor, slip: Mistake | None = None) -> Tensor:
    y, output = (output, y) if slip is ARGUMENTS_SWAPPED else (y, output)
    return (y - 0.5 * output).square().mean()


def _expect_step(step: object) -> Callable[..., Any]:
    if not callable(step):
        advice = " Is a `return` missing?" if step is None else ""
        fail(f"The result is {describe(step)}; it should be the function `step`.{advice}")
    expect(isinstance(step, tf.types.experimental.PolymorphicFunction), "The step is a plain function.", NOT_TRACED)
    return step


def _used_mean() -> Any:
    metric = keras.metrics.Mean()
    metric.update_state(_EARLIER_LOSS, sample_weight=_EARLIER_SAMPLES)
    return metric


def _mean(losses: Sequence[Tensor], sizes: Sequence[int]) -> float:
    total = sum(float(loss) * size for loss, size in zip(losses, sizes, strict=True))
    return (_EARLIER_LOSS * _EARLIER_SAMPLES + total) / (_EARLIER_SAMPLES + sum(sizes))


def _expect_loss_metric(metric: Any, losses: list[Tensor], sizes: list[int], others: dict | None = None) -> None:
    expect_close(
        float(metric.result()),
        _mean(losses, sizes),
        "the result of `loss_metric`",
        mistakes={
            METRIC_NOT_UPDATED: _EARLIER_LOSS,
            # With a relaxed shape, `x.shape[0]` is None only from the second batch size on.
            METRIC_NOT_WEIGHTED: OneOf(_mean(losses, [1] * len(sizes)), _mean(losses, [*sizes[:-1], 1])),
            METRIC_MULTIPLIED: lambda: _mean([a * b for a, b in zip(losses, sizes, strict=True)], [1] * len(sizes)),
            METRIC_RESET_IN_STEP: float(losses[-1]),
            **(others or {}),
        },
        given=f"The metric began with {_EARLIER_SAMPLES} samples of loss {_EARLIER_LOSS:g}. The batch sizes: {sizes}.",
    )


@make_train_step.case("a step trains in training mode, on the loss plus the penalties, and records that total")
def one_whole_step(answer: Answer, draw: Draw) -> None:
    net, rate, metric, rows = _Penalised(draw), draw.number(0.3, 0.6), _used_mean(), draw.integer(6, 9)
    x, y = normal(draw, rows, net.features), 3 + normal(draw, rows, net.outputs)
    optimizer = keras.optimizers.SGD(rate)  # Not yet built, like a learner's.
    result = _expect_step(answer(net.model, optimizer, _lopsided, metric))(to_tf(x), to_tf(y))
    nets.expect_mode([call for call in net.calls if not call.eager], training=True)

    def total(slip: Mistake | None, weights: Weights = net.weights) -> Tensor:
        output = net.output(weights, x, training=True)
        return _lopsided_oracle(y, output, slip) + net.penalties(weights, output, slip)

    def trained(slip: Mistake | None) -> Weights:
        batch = {"norm/moving_mean": x.mean(0), "norm/moving_variance": x.var(0, correction=0)}
        moving = {name: torch.lerp(value, net.weights[name], _MOMENTUM) for name, value in batch.items()}
        return nets.sgd(net.weights, partial(total, slip), rate) | moving

    loss, after = to_torch(result, "the result of `step`"), weights_of(net.model)
    # If the update used the right total, then only the returned value can be wrong.
    slips = [] if matches(after, trained(None)) else [ARGUMENTS_SWAPPED, PENALTIES_LEFT_OUT, PENALTIES_TOO_EARLY]
    expect_close(loss, total(None), "the result of `step`", mistakes={slip: partial(total, slip) for slip in slips})
    expect(not matches(after["dense/kernel"], net.weights["dense/kernel"], 0), "The kernel is as it was.", NO_UPDATE)
    expect_close(
        after,
        trained(None),
        "the model after one step",
        mistakes={PENALTIES_OFF_THE_TAPE: partial(trained, PENALTIES_OFF_THE_TAPE)},
    )
    bare = {METRIC_WITHOUT_PENALTIES: lambda: _mean([total(PENALTIES_LEFT_OUT)], [rows])}
    _expect_loss_metric(metric, [total(None)], [rows], bare)


def _plain_model(weights: Weights) -> Any:
    return keras.Sequential([keras.Input(weights["dense/kernel"].shape[:1]), nets.dense_layer(weights, "dense")])


@make_train_step.case("each step keeps its own model, and works with no penalties and with any batch size")
def several_steps(answer: Answer, draw: Draw) -> None:
    weights, rate, (large, small) = {"dense/kernel": normal(draw, 2, 1)}, draw.number(0.2, 0.4), (7, 2)
    model, metric, losses = _plain_model(weights), _used_mean(), []
    optimizer = keras.optimizers.SGD(rate, momentum=0.5)
    optimizer.build(model.trainable_variables)  # Making its variables in the step would cost another trace.
    step = _expect_step(answer(model, optimizer, _lopsided, metric))
    # Never called, so never traced. It must not take the place of the first.
    other = _plain_model(weights)
    answer(other, keras.optimizers.SGD(1.0), _lopsided, keras.metrics.Mean())

    given = "The check made two steps for two models, and called only the first step."
    kernel, velocity, sizes = weights["dense/kernel"], torch.zeros(2, 1), [large, large, small]
    for rows in sizes:
        x, y = normal(draw, rows, 2), 3 + normal(draw, rows, 1)
        try:
            step(to_tf(x), to_tf(y))
        except ValueError as error:
            foreign = f"path={other.weights[0].path}" in str(error) and "Unknown variable" in str(error)
            expect(not foreign, f"{given} Its optimizer got the second model's kernel.", WRONG_MODEL)
            raise
        losses.append(_lopsided_oracle(y, x @ kernel))
        velocity = 0.5 * velocity + x.T @ (0.5 * x @ kernel - y) / rows
        kernel = kernel - rate * velocity
    expect(matches(weights_of(other), weights, 0), f"{given} The second model has moved.", WRONG_MODEL)
    expect_close(weights_of(model), {"dense/kernel": kernel}, "the first model", given=given)
    _expect_loss_metric(metric, losses, sizes)


class _Accuracy(keras.metrics.SparseCategoricalAccuracy):
    """Says what is wrong with its arguments. Keras broadcasts them in silence, or fails deep in the graph."""

    def __init__(self, counts: bool) -> None:
        super().__init__()
        self.counts = counts  # Counting is slow to trace, so only the case that reads the result has it.

    @tf.autograph.experimental.do_not_convert
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        y_true, y_pred = tf.convert_to_tensor(y_true), tf.convert_to_tensor(y_pred)
        evidence = f"`accuracy_metric` got arguments of the shapes {y_true.shape} and {y_pred.shape}."
        if y_pred.shape.rank == 1:
            # Only the case that counts has class numbers as its labels.
            swapped = self.counts and y_true.dtype.is_floating and y_pred.dtype.is_integer
            fail(evidence, ARGUMENTS_SWAPPED if swapped else ACCURACY_OF_CLASSES)
        if self.counts:
            super().update_state(y_true, y_pred, sample_weight)


@make_val_step.case("a step runs in inference mode, changes no weight, and records the loss plus the penalties")
def validates(answer: Answer, draw: Draw) -> None:
    net, metric, rows = _Penalised(draw), _used_mean(), draw.integer(6, 9)
    x, y = normal(draw, rows, net.features), 3 + normal(draw, rows, net.outputs)
    _expect_step(answer(net.model, _lopsided, metric, _Accuracy(counts=False)))(to_tf(x), to_tf(y))
    expect(len(net.model.trainable_variables) == 4, "The model was trainable, and now is not.", MODEL_CHANGED)
    nets.expect_mode([call for call in net.calls if not call.eager], training=False)
    expect_close(weights_of(net.model), net.weights, "the model after the step", tolerance=0)

    def total(slip: Mistake | None) -> Tensor:
        output = net.output(net.weights, x, training=False)
        return _lopsided_oracle(y, output, slip) + net.penalties(net.weights, output, slip)

    slips = (ARGUMENTS_SWAPPED, PENALTIES_LEFT_OUT, PENALTIES_TOO_EARLY)
    _expect_loss_metric(metric, [total(None)], [rows], {s: lambda s=s: _mean([total(s)], [rows]) for s in slips})


@make_val_step.case("both metrics are means over all the samples, whatever the batch sizes")
def means_over_samples(answer: Answer, draw: Draw) -> None:
    weights = {"dense/kernel": normal(draw, 2, 3) / 4 + torch.tensor([[1.0, 0.0, -1.0], [0.0, 1.0, -1.0]])}
    metric, accuracy = _used_mean(), _Accuracy(counts=True)
    loss_fn = tf.autograph.experimental.do_not_convert(_cross_entropy)
    step = _expect_step(answer(_plain_model(weights), loss_fn, metric, accuracy))
    sizes, hits, losses = [draw.integer(7, 9), 2], [draw.integer(4, 6), 0], []
    for rows, right in zip(sizes, hits, strict=True):
        x = normal(draw, rows, 2)
        while (x @ weights["dense/kernel"]).sort().values.diff().min() < 1e-3:
            x = normal(draw, rows, 2)
        logits = x @ weights["dense/kernel"]
        y = torch.cat([logits.argmax(1)[:right], logits.argmin(1)[right:]])
        step(to_tf(x), to_tf(y))
        losses.append(cross_entropy(logits, y))
    _expect_loss_metric(metric, losses, sizes)
    counted = float(accuracy.count)
    evidence = f"After batches of {sizes[0]} and {sizes[1]}, `accuracy_metric` has counted {counted:g} samples."
    expect(counted > 0, evidence, METRIC_NOT_UPDATED)
    expect(counted != sizes[1] or float(accuracy.result()) > 0, evidence, METRIC_RESET_IN_STEP)
    expect_close(
        float(accuracy.result()),
        hits[0] / sum(sizes),
        "the result of `accuracy_metric`",
        given=f"The model is right on {hits[0]} of {sizes[0]} samples, and then on 0 of 2.",
    )


def _cross_entropy(y_true: Any, y_pred: Any) -> Any:
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y_true, y_pred))

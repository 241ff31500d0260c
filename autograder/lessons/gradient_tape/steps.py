"""The traced training step and validation step. Every new batch size costs a trace, so there are few.

A mistake's program would cost traces too, so most mistakes are known here by the number that they give.
"""

from collections.abc import Callable, Mapping
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from autograder.checking import Answer, Draw, Mistake, OneOf, expect, expect_close, fail, matches
from autograder.checking.compare import describe
from autograder.lessons.gradient_tape import networks as nets
from autograder.lessons.gradient_tape.exercise import tape_exercise
from autograder.lessons.gradient_tape.mistakes import (
    ARGUMENTS_SWAPPED,
    LOSS_AFTER_UPDATE,
    LOSS_FN_NOT_USED,
    MODEL_CHANGED,
    NOT_TRACED,
    OUTPUT_ALTERED,
)
from autograder.lessons.gradient_tape.networks import QuickMean, Weights, normal, to_tf, to_torch, weights_of
from autograder.lessons.gradient_tape.step_mistakes import (
    ACCURACY_OF_CLASSES,
    ACCURACY_WEIGHTED,
    METRIC_MULTIPLIED,
    METRIC_NOT_UPDATED,
    METRIC_NOT_WEIGHTED,
    METRIC_RESET_IN_STEP,
    METRIC_WITHOUT_PENALTIES,
    METRIC_WRONG_WEIGHT,
    MODEL_RAN_TWICE,
    PENALTIES_AVERAGED,
    PENALTIES_LEFT_OUT,
    PENALTIES_MISCOUNTED,
    PENALTIES_OFF_THE_TAPE,
    PENALTIES_TOO_EARLY,
    RETURNS_BARE_LOSS,
    RETURNS_METRIC,
    RETURNS_NOTHING,
    SCALED_BY_BATCH,
    SOME_PENALTIES,
    STEP_ERRORS,
    WRONG_MODEL,
)
from autograder.lessons.mistakes import ALL_PAIRS
from autograder.tensorflow_setup import keras, tf

make_train_step = tape_exercise(
    "make_train_step",
    errors=STEP_ERRORS,
    hints=[
        "Define `step(x, y)` inside `make_train_step`, put `@tf.function` on it, and return it without calling it.",
        "Inside the tape: call the model in training mode, compute the loss, then add the sum of `model.losses`.",
        "After the tape: get the gradients for `model.trainable_variables`, apply them, and update the metric with "
        "`sample_weight` set to the batch size.",
    ],
)
make_val_step = tape_exercise(
    "make_val_step",
    errors=STEP_ERRORS,
    hints=[
        "Start from the shape of your training step. No weight changes here, so you need no tape and no optimizer.",
        "Call the model once, in inference mode, and keep its output. Both metrics need it.",
        "The loss metric takes one number and a `sample_weight`. The accuracy metric takes the labels and the output.",
    ],
)

OUTPUT_SQUEEZED = ALL_PAIRS.because("Here `y` and the output both have shape (N, 1). Do not squeeze either of them.")
ACCURACY_ALTERED = ACCURACY_OF_CLASSES.because(
    "It may be any kind of accuracy, and it knows how to read the output. Use no softmax and no rounding."
)


@tf.autograph.experimental.do_not_convert
def _lopsided(y_true: Any, y_pred: Any) -> Any:
    """A squared error that is not symmetric, so that swapped arguments show. It is also quick to trace."""
    return tf.reduce_mean(tf.square(y_true - 0.5 * y_pred))


def _lopsided_oracle(y: Tensor, output: Tensor) -> Tensor:
    return (y - 0.5 * output).square().mean()


def _expect_step(step: object) -> Callable[..., Any]:
    if not callable(step):
        advice = " Is a `return` missing?" if step is None else ""
        fail(f"The result is {describe(step)}; it should be the function `step`.{advice}")
    expect(isinstance(step, tf.types.experimental.PolymorphicFunction), "The step is a plain function.", NOT_TRACED)
    return step


class _Tally:
    """A `Mean` that has been used before, and what each step adds to it."""

    def __init__(self) -> None:
        self.metric, self.total, self.count = QuickMean(), 26.0, 13.0
        self.metric.total.assign(self.total)
        self.metric.count.assign(self.count)

    def expect_added(self, loss: Tensor, rows: int, mistakes: Mapping[Mistake, object]) -> None:
        total, count = float(self.metric.total.numpy()), float(self.metric.count.numpy())
        added, weight = torch.tensor(total - self.total), count - self.count
        evidence = f"A batch of {rows} took the count of `loss_metric` from {self.count:g} to {count:g}."
        expect(weight != 0, evidence, METRIC_NOT_UPDATED)
        expect(weight > 0, evidence, METRIC_RESET_IN_STEP)
        expect(weight != 1, evidence, METRIC_MULTIPLIED if matches(added, rows * loss) else METRIC_NOT_WEIGHTED)
        expect(matches(weight, float(rows)), evidence, METRIC_WRONG_WEIGHT)
        expect_close(added / rows, loss, "the loss that `loss_metric` got", mistakes=mistakes)
        self.total, self.count = total, count


def _plain_mistakes(loss: Tensor, rows: int) -> dict[Mistake, object]:
    return {SCALED_BY_BATCH: OneOf(loss * rows, loss / rows)}


class _Batch:
    """For a network with every trait. Each mistake in the total gives a number of its own."""

    def __init__(self, draw: Draw, training: bool) -> None:
        (features, outputs), self.rows, self.training = draw.sizes(2, high=4), draw.size(7, 9), training
        while True:
            self.net = net = nets.network(draw, features, outputs)
            self.x, self.y = normal(draw, self.rows, features), 3 + normal(draw, self.rows, outputs)
            self.right, wrong = self.total(net.weights), self._wrong_totals()
            groups = combinations([[self.right], *wrong.values()], 2)
            if all(abs(float(a - b)) > 0.005 for first, second in groups for a in first for b in second):
                break
        self.mistakes = {mistake: OneOf(*totals) for mistake, totals in wrong.items()}

    def bare(self, weights: Weights) -> Tensor:
        return _lopsided_oracle(self.y, self.net(weights, self.x, self.training))

    def total(self, weights: Weights) -> Tensor:
        return self.bare(weights) + self.net.penalties(weights, self.x, self.training).sum()

    def _wrong_totals(self) -> dict[Mistake, list[Tensor]]:
        weights, rows = self.net.weights, self.rows
        bare, each = self.bare(weights), self.net.penalties(weights, self.x, self.training)
        added = each.sum()
        return {
            ARGUMENTS_SWAPPED: [_lopsided_oracle(self.net(weights, self.x, self.training), self.y) + added],
            PENALTIES_LEFT_OUT: [bare],
            PENALTIES_TOO_EARLY: [bare + each[:2].sum()],
            PENALTIES_AVERAGED: [bare + each.mean()],
            SOME_PENALTIES: [*(bare + each), *(bare + added - each[:2])],
            PENALTIES_MISCOUNTED: [bare + 2 * added, bare - added],
            SCALED_BY_BATCH: [bare + added / rows, bare + added * rows],
        }


def _plain_model(weights: Weights) -> Any:
    return keras.Sequential([keras.Input((len(weights["dense/kernel"]),)), nets.dense_layer(weights, "dense")])


def _returned(result: Any) -> Tensor:
    expect(result is not None, "The result of `step` is None.", RETURNS_NOTHING)
    return nets.to_loss(result, "the result of `step`")


@make_train_step.case("each step keeps its own model, and works with no penalties and with any batch size")
def several_steps(answer: Answer, draw: Draw) -> None:
    weights, rate = {"dense/kernel": normal(draw, 2, 1)}, draw.number(0.2, 0.4)
    model, tally, optimizer = _plain_model(weights), _Tally(), keras.optimizers.SGD(rate, momentum=0.5)
    optimizer.build(model.trainable_variables)  # Making its variables in the step would cost another trace.
    step = _expect_step(answer(model, optimizer, _lopsided, tally.metric))
    # Never called, so never traced. It must not take the place of the first.
    other = _plain_model(weights)
    second = answer(other, keras.optimizers.SGD(1.0), _lopsided, keras.metrics.Mean())
    expect(second is not step, "Two calls, for two models, returned the same step.", WRONG_MODEL)

    given = "The check made two steps for two models, and called only the first step."
    kernel, velocity, large = weights["dense/kernel"], torch.zeros(2, 1), draw.size(6, 9)
    for count, rows in enumerate([large, large, draw.size(3, 5)], 1):
        x, y = normal(draw, rows, 2), 3 + normal(draw, rows, 1)
        try:
            returned = _returned(step(to_tf(x), to_tf(y)))
        except ValueError as error:
            foreign = f"path={other.weights[0].path}" in str(error) and "Unknown variable" in str(error)
            expect(not foreign, f"{given} Its optimizer got the second model's kernel.", WRONG_MODEL)
            raise
        expect(matches(weights_of(other), weights, 0), f"{given} The second model has moved.", WRONG_MODEL)
        before, after, loss = kernel, to_torch(model.weights[0]), _lopsided_oracle(y, x @ kernel)
        nets.expect_updates(optimizer, count, not torch.equal(after, weights["dense/kernel"]))
        velocity = 0.5 * velocity + x.T @ (0.5 * x @ kernel - y) / rows
        kernel = kernel - rate * velocity

        mistakes = _plain_mistakes(loss, rows) | {ARGUMENTS_SWAPPED: _lopsided_oracle(x @ before, y)}
        mistakes[LOSS_FN_NOT_USED] = (y - x @ before).square().mean()
        mistakes[OUTPUT_SQUEEZED] = _lopsided_oracle(y, (x @ before)[:, 0])
        returns = {RETURNS_METRIC: to_torch(tally.metric.result()), LOSS_AFTER_UPDATE: _lopsided_oracle(y, x @ kernel)}
        expect_close(returned, loss, "the result of `step`", mistakes=mistakes | returns)
        expect_close(after, kernel, f"the kernel after step {count}", start=before)
        tally.expect_added(loss, rows, mistakes)


@make_train_step.case("a step trains in training mode, on the loss plus the penalties, and records that total")
def one_whole_step(answer: Answer, draw: Draw) -> None:
    batch, rate, tally = _Batch(draw, training=True), draw.number(0.3, 0.6), _Tally()
    net, model = batch.net, batch.net.in_keras()
    optimizer = keras.optimizers.SGD(rate)  # Not yet built, like a learner's.
    step = _expect_step(answer(model, optimizer, _lopsided, tally.metric))
    returned = _returned(step(to_tf(batch.x), to_tf(batch.y)))
    nets.expect_mode([call for call in net.calls if not call.eager], training=True)

    after, right, bare = net.trained_in(model, optimizer), net.trained(batch.total, rate), batch.bare(net.weights)
    # If the update used the right total, then only the returned value can be wrong.
    mistakes: Mapping[Mistake, object] = {RETURNS_BARE_LOSS: bare} if matches(after, right) else batch.mistakes
    expect_close(returned, batch.right, "the result of `step`", mistakes=mistakes)
    off_the_tape = {PENALTIES_OFF_THE_TAPE: lambda: net.trained(batch.bare, rate)}
    expect_close(after, right, "the model after one step", mistakes=off_the_tape, start=net.weights)

    old, mean = net.weights["norm/moving_mean"], batch.x.mean(0)
    expect_close(
        weights_of(model)["norm/moving_mean"],
        mean.lerp(old, net.MOMENTUM),
        "the moving mean after one step",
        mistakes={MODEL_RAN_TWICE: mean.lerp(old, net.MOMENTUM**2)},
        start=old,
    )
    tally.expect_added(batch.right, batch.rows, {METRIC_WITHOUT_PENALTIES: bare})


def _has_a_label_for_each_row(y_true: Any, y_pred: Any) -> bool:
    is_known = y_pred.shape.rank == 2 and y_true.shape.is_fully_defined()
    return is_known and y_true.shape == y_pred.shape[:1] and (y_true.dtype, y_pred.dtype) == (tf.int64, tf.float32)


class _Accuracy(keras.metrics.SparseCategoricalAccuracy):
    """Says what is wrong with its arguments. Keras broadcasts them in silence, or fails deep in the graph."""

    def __init__(self, counts: bool) -> None:
        super().__init__()
        self.counts = counts  # Counting is slow to trace, so only the case that reads the result has it.
        self.output_sum = self.add_variable(shape=(), initializer="zeros")

    @tf.autograph.experimental.do_not_convert
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        y_true, y_pred = tf.convert_to_tensor(y_true), tf.convert_to_tensor(y_pred)
        evidence = f"`accuracy_metric` got arguments of the shapes {y_true.shape} and {y_pred.shape}."
        if y_pred.shape.rank == 1:
            # Only the case that counts has class numbers as its labels.
            swapped = self.counts and y_true.dtype.is_floating and y_pred.dtype.is_integer
            fail(evidence, ARGUMENTS_SWAPPED if swapped else ACCURACY_OF_CLASSES)
        if not self.counts:
            self.output_sum.value.assign(tf.reduce_sum(tf.cast(y_pred, tf.float32)), read_value=False)
        elif sample_weight is None and _has_a_label_for_each_row(y_true, y_pred):
            # What Keras does for these shapes, in fewer operations.
            hits = tf.cast(tf.equal(tf.argmax(y_pred, 1), y_true), tf.float32)
            self.total.value.assign_add(tf.reduce_sum(hits), read_value=False)
            self.count.value.assign_add(float(y_true.shape[0]), read_value=False)
        else:
            super().update_state(y_true, y_pred, sample_weight)


@tf.autograph.experimental.do_not_convert
def _cross_entropy(y_true: Any, y_pred: Any) -> Any:
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(y_true, tf.int64), y_pred))


@make_val_step.case("both metrics are means over all the samples, whatever the batch sizes")
def means_over_samples(answer: Answer, draw: Draw) -> None:
    weights = {"dense/kernel": normal(draw, 2, 3) / 4 + torch.tensor([[1.0, 0.0, -1.0], [0.0, 1.0, -1.0]])}
    tally, accuracy = _Tally(), _Accuracy(counts=True)
    step = _expect_step(answer(_plain_model(weights), _cross_entropy, tally.metric, accuracy))
    sizes, hits = [draw.size(7, 9), draw.size(4, 5)], [draw.integer(4, 6), 0]
    for rows, right in zip(sizes, hits, strict=True):
        x = normal(draw, rows, 2)
        while (x @ weights["dense/kernel"]).sort().values.diff().min() < 1e-3:
            x = normal(draw, rows, 2)
        logits = x @ weights["dense/kernel"]
        y = torch.cat([logits.argmax(1)[:right], logits.argmin(1)[right:]])
        step(to_tf(x), to_tf(y))
        loss = cross_entropy(logits, y)
        twice = {OUTPUT_ALTERED: cross_entropy(logits.softmax(1), y)}
        tally.expect_added(loss, rows, _plain_mistakes(loss, rows) | twice)
    counted = float(accuracy.count)
    evidence = f"After batches of {sizes[0]} and {sizes[1]}, `accuracy_metric` has counted {counted:g} samples."
    expect(counted > 0, evidence, METRIC_NOT_UPDATED)
    expect(counted != sizes[1] or float(accuracy.result()) > 0, evidence, METRIC_RESET_IN_STEP)
    expect_close(
        float(accuracy.result()),
        hits[0] / sum(sizes),
        "the result of `accuracy_metric`",
        mistakes={ACCURACY_WEIGHTED: OneOf(hits[0] / sizes[0] / 2, hits[0] * sizes[0] / sum(n * n for n in sizes))},
        given=f"The model is right on {hits[0]} of {sizes[0]} samples, and then on 0 of {sizes[1]}.",
    )


@make_val_step.case("a step runs in inference mode, changes no weight, and records the loss plus the penalties")
def validates(answer: Answer, draw: Draw) -> None:
    batch, tally, accuracy = _Batch(draw, training=False), _Tally(), _Accuracy(counts=False)
    net, model = batch.net, batch.net.in_keras()
    _expect_step(answer(model, _lopsided, tally.metric, accuracy))(to_tf(batch.x), to_tf(batch.y))
    # First, because a frozen model also loses the penalties on its weights.
    expect(model.trainable_variables, "The model was trainable, and now is not.", MODEL_CHANGED)
    nets.expect_mode([call for call in net.calls if not call.eager], training=False)
    net.expect_same_weights(model, "the model")
    tally.expect_added(batch.right, batch.rows, batch.mistakes)
    net.expect_same_flags(model)
    if not matches(got := to_torch(accuracy.output_sum), right := net(net.weights, batch.x).sum(), 1e-3):
        evidence = f"The output's values add up to {right:.4g}. Those that `accuracy_metric` got add up to {got:.4g}."
        fail(evidence, ACCURACY_ALTERED if got else None)

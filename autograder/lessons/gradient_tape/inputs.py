"""Gradients with respect to an input: once, and then the gradient of that gradient."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, fail, matches
from autograder.lessons.gradient_tape.exercise import tape_exercise
from autograder.lessons.gradient_tape.mistakes import ARGUMENTS_SWAPPED, LOSS_FN_NOT_USED, NONE_ERRORS, OUTSIDE_THE_TAPE
from autograder.lessons.gradient_tape.networks import (
    Network,
    Weights,
    expect_mode,
    gradients_of,
    items,
    network,
    normal,
    to_loss,
    to_tf,
    to_torch,
)
from autograder.lessons.gradient_tape.state import tape_is_open
from autograder.tensorflow_setup import tf

INPUT_NOT_WATCHED = Mistake(
    "input-not-watched",
    "No tape was watching `x` when the model ran.",
    "A tape follows trainable variables by itself, but not plain tensors. Call `tape.watch(x)` inside the `with` "
    "block, before `x` is first used.",
)
GRADIENT_OF_OUTPUT = Mistake(
    "gradient-of-output",
    "This is the gradient of the model's output, not of the loss.",
    "Given a tensor with many values, `tape.gradient` differentiates their sum, with no warning. Give it the loss.",
)
USED_PREDICT = Mistake(
    "used-predict",
    "You ran the model with `model.predict`.",
    "That returns a NumPy array, and a tape cannot follow NumPy. Call the model itself, as in `model(x)`.",
)

input_gradient = tape_exercise(
    "input_gradient",
    hints=[
        "Open a `tf.GradientTape()` in a `with` block, and compute the whole loss inside it.",
        "`x` is a tensor, not a variable. Tell the tape about it before you call the model.",
        "After the block, the tape's `gradient` method takes the loss first and `x` second.",
    ],
)


def _expect_watching(net: Network, evidence: str) -> None:
    if net.calls:
        expect(any(call.on_tape for call in net.calls), f"{evidence} The model ran on no tape.", OUTSIDE_THE_TAPE)
        expect(any(call.input_watched for call in net.calls), evidence, INPUT_NOT_WATCHED)


def _expect_input_gradient(answer: Answer, draw: Draw, *axes: int) -> None:
    features, outputs = draw.size(2, 5), 1 if draw.awkward else draw.size(2, 5)
    net, loss_on_tape = network(draw, features, outputs), []
    x, y = normal(draw, *axes, features), normal(draw, *axes, outputs)

    @tf.autograph.experimental.do_not_convert
    def loss_fn(y_true: Any, y_pred: Any) -> Any:
        loss_on_tape.append(tape_is_open())
        return tf.reduce_mean(tf.square(y_true - 2 * y_pred))

    model = net.in_keras(*axes[1:])
    result = answer(model, loss_fn, to_tf(x), to_tf(y))
    if result is None:
        expect(model.predict_function is None, "The result is None.", USED_PREDICT)
        _expect_watching(net, "The result is None.")
        if loss_on_tape and not any(loss_on_tape):
            fail("The result is None. `loss_fn` ran after the `with` block had ended.", OUTSIDE_THE_TAPE)
        fail(
            "The result is None. Either a `return` is missing, or the tape found no path. `tape.gradient` takes "
            "the loss first and `x` second, and it cannot follow NumPy or Python numbers."
        )
    found = to_torch(result)
    expect_mode(net.calls, training=False)
    net.expect_same_weights(model, "the model")

    def slope(loss: Any) -> Tensor:
        return gradients_of(lambda leaves: loss(net(net.weights, leaves["x"])), {"x": x})["x"]

    mistakes = {
        ARGUMENTS_SWAPPED: partial(slope, lambda output: (output - 2 * y).square().mean()),
        GRADIENT_OF_OUTPUT: partial(slope, torch.sum),
    }
    if not loss_on_tape:
        of_output = matches(found, mistakes[GRADIENT_OF_OUTPUT](), 1e-3)
        fail("`loss_fn` was never called.", GRADIENT_OF_OUTPUT if of_output else LOSS_FN_NOT_USED)
    expect_close(found, slope(lambda output: (y - 2 * output).square().mean()), mistakes=mistakes, tolerance=3e-4)
    net.expect_same_flags(model)


@input_gradient.case("the result is the gradient of the loss with respect to x")
def gradient_for_x(answer: Answer, draw: Draw) -> None:
    _expect_input_gradient(answer, draw, draw.batch(3, 4))


@input_gradient.case("any model runs in inference mode and does not change, and x may have any shape")
def model_is_left_alone(answer: Answer, draw: Draw) -> None:
    _expect_input_gradient(answer, draw, 1, draw.size(2, 3))


gradient_penalty = tape_exercise(
    "gradient_penalty",
    errors=NONE_ERRORS,
    hints=[
        "You need two gradients: of the scores with respect to `x`, and of the loss with respect to the weights. "
        "So you need two tapes, one inside the other.",
        "The inner tape watches `x` and records the call of the critic. Ask it for its gradient while the outer "
        "tape is still open.",
        "`tf.norm` takes an `axis`. Finish the loss inside the outer block, and ask the outer tape after it.",
    ],
)


def _slope_lengths(x: Tensor, weights: Weights) -> Tensor:
    # In closed form, so that the oracle needs no second derivative from autograd.
    hidden = (x @ weights["hidden/kernel"] + weights["hidden/bias"]).tanh()
    upstream = weights.get("frozen/scale", 1.0) * weights["last/kernel"].T
    return (((1 - hidden**2) * upstream) @ weights["hidden/kernel"].T).norm(dim=1)


class _Critic:
    """Some slopes are shorter than 1, and some are longer."""

    def __init__(self, draw: Draw) -> None:
        rows, features = draw.sizes(2, low=3)
        self.net, self.weight = network(draw, features, 1, without=["batch_norm", "dropout"]), draw.number(2, 4)
        while True:
            self.x = 1.5 * normal(draw, rows, features)
            short, long = _slope_lengths(self.x, self.net.weights).aminmax()
            if long > 2 * short:
                break
        self.net.weights["last/kernel"] *= 1.5 / long

    def score(self, weights: Weights) -> Tensor:
        return self.net(weights, self.x).mean()

    def penalty(self, weights: Weights) -> Tensor:
        return (_slope_lengths(self.x, weights) - 1).square().mean()

    def run(self, answer: Answer) -> tuple[Tensor, Any]:
        model = self.net.in_keras()
        try:
            result = answer(model, to_tf(self.x), self.weight)
        except (ValueError, TypeError) as error:
            if "None" in str(error):
                _expect_watching(self.net, "The gradient with respect to `x` is None, and using it raised an error.")
            raise
        loss, gradients = items(result, 2)
        self.net.expect_same_weights(model, "the critic")
        self.net.expect_same_flags(model)
        return to_loss(loss, "the loss"), gradients

    def expect_loss(self, loss: Tensor) -> None:
        score, penalty = self.score(self.net.weights), self.penalty(self.net.weights)
        given = (
            f"There are {len(self.x)} samples, and `weight` is {self.weight}. The mean score is {score:.4g}, and the "
            f"penalty should be {penalty:.4g}."
        )
        expect_close(loss, score + self.weight * penalty, "the loss", tolerance=5e-4, given=given)


@gradient_penalty.case("the loss is the mean score plus the weighted penalty")
def penalised_loss(answer: Answer, draw: Draw) -> None:
    critic = _Critic(draw)
    critic.expect_loss(critic.run(answer)[0])


@gradient_penalty.case("the gradients are those of the whole loss, penalty included")
def second_order(answer: Answer, draw: Draw) -> None:
    critic = _Critic(draw)
    (loss, gradients), names = critic.run(answer), critic.net.trainable
    found = items(gradients, len(names), "the list of gradients")
    expect(any(gradient is not None for gradient in found), "Every gradient is None.", OUTSIDE_THE_TAPE)
    right = gradients_of(lambda w: critic.score(w) + critic.weight * critic.penalty(w), critic.net.weights)
    expect_close(
        {name: to_torch(g, f"the gradient for `{name}`") for name, g in zip(names, found, strict=True)},
        {name: right[name] for name in names},
        "the gradients",
        tolerance=1e-3,
    )
    critic.expect_loss(loss)

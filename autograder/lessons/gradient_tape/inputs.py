"""Gradients with respect to an input: once, and then the gradient of that gradient."""

from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, fail, matches
from autograder.checking.gradients import finite_differences
from autograder.lessons.gradient_tape.exercise import TapeExercise
from autograder.lessons.gradient_tape.mistakes import ARGUMENTS_SWAPPED, MODEL_CHANGED, NONE_ERRORS, OUTSIDE_THE_TAPE
from autograder.lessons.gradient_tape.networks import (
    OutputPenalty,
    TwoLayers,
    Weights,
    expect_mode,
    far_apart,
    gradients_of,
    items,
    normal,
    to_tf,
    to_torch,
    weights_of,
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
PENALTIES_ADDED = Mistake(
    "penalties-added",
    "The gradient includes the model's penalties.",
    "Training adds `model.losses`. This exercise asks for the gradient of `loss_fn` alone.",
)

input_gradient = TapeExercise(
    "input_gradient",
    hints=[
        "Open a `tf.GradientTape()` in a `with` block, and compute the whole loss inside it.",
        "`x` is a tensor, not a variable. Tell the tape about it before you call the model.",
        "After the block, the tape's `gradient` method takes the loss first and `x` second.",
    ],
)


def _expect_watching(network: TwoLayers, evidence: str) -> None:
    if network.calls:
        expect(any(call.on_tape for call in network.calls), f"{evidence} The model ran on no tape.", OUTSIDE_THE_TAPE)
        expect(any(call.input_watched for call in network.calls), evidence, INPUT_NOT_WATCHED)


@input_gradient.case("the result is the gradient of the loss with respect to x")
def matches_finite_differences(answer: Answer, draw: Draw) -> None:
    rows, features, outputs = draw.sizes(3, high=4)
    network, loss_on_tape = TwoLayers(draw, features, outputs), []
    x, y = normal(draw, rows, features), normal(draw, rows, outputs)

    @tf.autograph.experimental.do_not_convert
    def loss_fn(y_true: Any, y_pred: Any) -> Any:
        loss_on_tape.append(tape_is_open())
        return tf.reduce_mean(tf.square(y_true - 2 * y_pred))

    model = network.in_keras(OutputPenalty())
    result = answer(model, loss_fn, to_tf(x), to_tf(y))
    if result is None:
        expect(model.predict_function is None, "The result is None.", USED_PREDICT)
        _expect_watching(network, "The result is None.")
        if loss_on_tape and not any(loss_on_tape):
            fail("The result is None. `loss_fn` ran after the `with` block had ended.", OUTSIDE_THE_TAPE)
        fail(
            "The result is None. Either a `return` is missing, or the tape found no path. `tape.gradient` takes "
            "the loss first and `x` second, and it cannot follow NumPy or Python numbers."
        )

    exact = {name: weight.double() for name, weight in network.weights.items()}

    def slope(loss: Any) -> Tensor:
        return finite_differences(lambda point: loss(network(exact, point)), x).float()

    def bare(output: Tensor) -> Tensor:
        return (y - 2 * output).square().mean()

    expect_close(
        to_torch(result),
        slope(bare),
        mistakes={
            PENALTIES_ADDED: partial(slope, lambda out: bare(out) + OutputPenalty.STRENGTH * out.square().mean()),
            ARGUMENTS_SWAPPED: partial(slope, lambda output: (output - 2 * y).square().mean()),
            GRADIENT_OF_OUTPUT: partial(slope, torch.sum),
        },
        tolerance=1e-3,
    )


@input_gradient.case("the model runs in inference mode and does not change")
def model_is_left_alone(answer: Answer, draw: Draw) -> None:
    network = TwoLayers(draw, 3, 3)
    model, x, y = network.in_keras(), to_tf(normal(draw, 3, 3)), to_tf(normal(draw, 3, 3))
    answer(model, lambda y_true, y_pred: tf.reduce_mean(tf.square(y_true - y_pred)), x, y)
    expect_mode(network.calls, training=False)
    expect_close(weights_of(model), network.weights, "the model after the call", tolerance=0)
    expect(len(model.trainable_variables) == 4, "The model was trainable, and now is not.", MODEL_CHANGED)


PENALTY_HAS_NO_GRADIENT = Mistake(
    "penalty-has-no-gradient",
    "The penalty adds nothing to the gradients.",
    "Yours are the gradients of the mean score alone. The outer tape must record every step of the penalty. So the "
    "inner tape's `gradient` call belongs inside the outer `with` block, and no step may go through NumPy.",
)
ONE_NORM = Mistake(
    "one-norm-for-the-batch",
    "You took one norm of the whole batch's gradient.",
    "Each sample has its own slope. Take the norm along axis 1, and the mean at the end.",
)
SLOPES_OF_THE_MEAN = Mistake(
    "slopes-of-the-mean",
    "Every slope is divided by the batch size.",
    "That is what the gradient of the *mean* score gives. The gradient of the *sum* has each sample's own slope "
    "in its row.",
)
NORM_OF_COLUMNS = Mistake(
    "norm-of-columns",
    "You took a norm for each feature, not for each sample.",
    "A sample's slope is a row. `axis` names the axis that disappears, so it must be 1.",
)
SQUARED_LENGTH = Mistake(
    "squared-length",
    "The penalty uses the squared length of each slope.",
    "The Euclidean length is the square root of the sum of the squares.",
)
_SLIPS = (ONE_NORM, SLOPES_OF_THE_MEAN, NORM_OF_COLUMNS, SQUARED_LENGTH)

gradient_penalty = TapeExercise(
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


def _penalised(critic: TwoLayers, x: Tensor, weight: float, slip: Mistake | None, weights: Weights) -> Tensor:
    # The slopes in closed form, so that the oracle needs no second derivative from autograd.
    hidden = (x @ weights["hidden/kernel"] + weights["hidden/bias"]).tanh()
    slopes = ((1 - hidden**2) * weights["last/kernel"].T) @ weights["hidden/kernel"].T
    slopes = slopes / len(x) if slip is SLOPES_OF_THE_MEAN else slopes
    lengths = slopes.norm(dim=None if slip is ONE_NORM else 0 if slip is NORM_OF_COLUMNS else 1)
    penalty = ((lengths**2 if slip is SQUARED_LENGTH else lengths) - 1).square().mean()
    return critic(weights, x).mean() + weight * (penalty.detach() if slip is PENALTY_HAS_NO_GRADIENT else penalty)


def _critic_problem(draw: Draw) -> tuple[TwoLayers, Tensor, float]:
    while True:
        rows, features = draw.sizes(2, low=3)
        critic, x, weight = TwoLayers(draw, features, 1), normal(draw, rows, features), draw.number(2, 4)
        losses = [_penalised(critic, x, weight, slip, critic.weights) for slip in (None, *_SLIPS)]
        if all(far_apart(*pair) for pair in combinations(losses, 2)):
            return critic, x, weight


def _call(answer: Answer, critic: TwoLayers, x: Tensor, weight: float) -> tuple[Tensor, Any]:
    model = critic.in_keras()
    try:
        result = answer(model, to_tf(x), weight)
    except (ValueError, TypeError) as error:
        if "None" in str(error):
            _expect_watching(critic, "The gradient with respect to `x` is None, and using it raised an error.")
        raise
    loss, gradients = items(result, 2)
    expect(matches(weights_of(model), critic.weights, 0), "The critic's weights have changed.", MODEL_CHANGED)
    return to_torch(loss, "the loss"), gradients


@gradient_penalty.case("the loss is the mean score plus the weighted penalty")
def penalised_loss(answer: Answer, draw: Draw) -> None:
    critic, x, weight = _critic_problem(draw)
    oracle = partial(_penalised, critic, x, weight, weights=critic.weights)
    mistakes = {slip: partial(oracle, slip) for slip in _SLIPS}
    score, total = critic(critic.weights, x).mean(), oracle(None)
    given = (
        f"There are {len(x)} samples, and `weight` is {weight}. The mean score is {score:.4g}, and the penalty "
        f"should be {(total - score) / weight:.4g}."
    )
    expect_close(_call(answer, critic, x, weight)[0], total, "the loss", mistakes=mistakes, tolerance=5e-4, given=given)


@gradient_penalty.case("the gradients are those of the whole loss, penalty included")
def second_order(answer: Answer, draw: Draw) -> None:
    critic, x, weight = _critic_problem(draw)
    found = items(_call(answer, critic, x, weight)[1], len(critic.weights), "the list of gradients")
    expect(any(gradient is not None for gradient in found), "Every gradient is None.", OUTSIDE_THE_TAPE)

    def oracle(slip: Mistake | None) -> Weights:
        return gradients_of(partial(_penalised, critic, x, weight, slip), critic.weights)

    expect_close(
        {name: to_torch(g, f"the gradient for `{name}`") for name, g in zip(critic.weights, found, strict=True)},
        oracle(None),
        "the gradients",
        mistakes={slip: partial(oracle, slip) for slip in (PENALTY_HAS_NO_GRADIENT, *_SLIPS)},
        tolerance=1e-3,
    )

"""Two tasks on one model, trained on a weighted sum of their losses."""

from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, matches
from autograder.lessons import mistakes as shared
from autograder.lessons.gradient_tape import networks as nets
from autograder.lessons.gradient_tape.exercise import TapeExercise
from autograder.lessons.gradient_tape.mistakes import NO_UPDATE
from autograder.lessons.gradient_tape.networks import Weights, far_apart, items, normal, to_tf, to_torch, weights_of
from autograder.tensorflow_setup import keras

ALL_PAIRS = shared.ALL_PAIRS
LOGITS_AS_PROBABILITIES = Mistake(
    "logits-as-probabilities",
    "The cross-entropy treats the logits as probabilities.",
    "Keras expects probabilities unless you pass `from_logits=True`.",
)
SOFTMAX_TWICE = Mistake(
    "softmax-twice",
    "The softmax is applied twice.",
    "With `from_logits=True` the loss applies it for you. Pass the logits as they are.",
)
WEIGHTS_IGNORED = Mistake(
    "task-weights-ignored",
    "The update comes from the plain sum of the two losses.",
    "Multiply each loss by its weight inside the tape, and differentiate that total.",
)
WEIGHTS_SWAPPED = Mistake(
    "task-weights-swapped",
    "Each loss got the other one's weight.",
    "The first weight is for the class loss, and the second for the value loss.",
)
RETURNS_WEIGHTED = Mistake(
    "returns-weighted-losses",
    "You returned the losses after weighting them.",
    "Unweighted losses can be compared between runs that use different weights.",
)
LOSSES_SWAPPED = Mistake(
    "losses-swapped",
    "The two losses are returned in the opposite order.",
    "Return `class_loss` first and `value_loss` second.",
)

multitask_step = TapeExercise(
    "multitask_step",
    hints=[
        "Call the model once, and unpack its two outputs. Compute both losses and their weighted sum inside the tape.",
        "`keras.losses.SparseCategoricalCrossentropy` gives a mean over the batch. Tell it that it gets logits.",
        "Print the shapes of `estimates` and `targets`, and then the shape of their difference.",
    ],
)


class _TwoHeads:
    def __init__(self, draw: Draw) -> None:
        rows = draw.integer(5, 8)
        self.weights = nets.draw_dense(draw, "body", 2, 4) | nets.draw_dense(draw, "classes", 4, 3)
        self.weights |= nets.draw_dense(draw, "value", 4, 1)
        self.x, self.targets = normal(draw, rows, 2), 2 * normal(draw, rows)
        self.labels = draw.integers(rows, below=3).cpu()
        self.task_weights, self.rate = (draw.number(1.5, 2.5), draw.number(0.2, 0.5)), draw.number(0.3, 0.6)

    def losses(self, slip: Mistake | None, weights: Weights | None = None) -> Tensor:
        weights = weights or self.weights
        hidden = nets.dense(weights, "body", self.x).tanh()
        logits, estimates = nets.dense(weights, "classes", hidden), nets.dense(weights, "value", hidden)
        if slip is LOGITS_AS_PROBABILITIES:
            logits = logits.clamp(1e-7, 1 - 1e-7).log()
        logits = logits.softmax(1) if slip is SOFTMAX_TWICE else logits
        errors = (estimates if slip is ALL_PAIRS else estimates[:, 0]) - self.targets
        losses = torch.stack([cross_entropy(logits, self.labels), errors.square().mean()])
        losses = losses.flip(0) if slip is LOSSES_SWAPPED else losses
        return losses * torch.tensor(self.task_weights) if slip is RETURNS_WEIGHTED else losses

    def trained(self, first: float, second: float) -> Weights:
        return nets.sgd(self.weights, lambda w: self.losses(None, w) @ torch.tensor([first, second]), self.rate)

    def run(self, answer: Answer) -> tuple[Any, Weights]:
        calls: list[nets.Call] = []
        x = keras.Input((2,))
        hidden = nets.dense_layer(self.weights, "body", "tanh")(nets.Probe(calls)(x))
        model = keras.Model(x, [nets.dense_layer(self.weights, name)(hidden) for name in ("classes", "value")])
        batch = to_tf(self.x), to_tf(self.labels), to_tf(self.targets)
        result = answer(model, keras.optimizers.SGD(self.rate), *batch, self.task_weights)
        nets.expect_mode(calls, training=True)
        return result, weights_of(model)


@multitask_step.case("it returns the two losses from before the update, unweighted")
def two_losses(answer: Answer, draw: Draw) -> None:
    slips = (ALL_PAIRS, LOGITS_AS_PROBABILITIES, SOFTMAX_TWICE, RETURNS_WEIGHTED, LOSSES_SWAPPED)
    problem = _TwoHeads(draw)
    while not all(far_apart(*pair) for pair in combinations(map(problem.losses, (None, *slips)), 2)):
        problem = _TwoHeads(draw)
    names = ("class_loss", "value_loss")
    result = zip(names, items(problem.run(answer)[0], 2), strict=True)
    found = {name: to_torch(loss, f"`{name}`") for name, loss in result}

    def oracle(slip: Mistake | None) -> Weights:
        return dict(zip(names, problem.losses(slip), strict=True))

    expect(not matches(found, oracle(RETURNS_WEIGHTED)), "Each loss is multiplied by its weight.", RETURNS_WEIGHTED)
    expect(not matches(found, oracle(LOSSES_SWAPPED)), "The first is the squared error.", LOSSES_SWAPPED)
    # One at a time, so that a mistake in one loss is named even if the other is wrong too.
    for name, suspects in zip(names, [(LOGITS_AS_PROBABILITIES, SOFTMAX_TWICE), (ALL_PAIRS,)], strict=True):
        mistakes = {slip: oracle(slip)[name] for slip in suspects}
        expect_close(found[name], oracle(None)[name], f"`{name}`", mistakes=mistakes)


@multitask_step.case("one update follows the weighted sum of the losses")
def weighted_update(answer: Answer, draw: Draw) -> None:
    problem = _TwoHeads(draw)
    expect_close(
        problem.run(answer)[1],
        problem.trained(*problem.task_weights),
        "the model after one step",
        mistakes={
            NO_UPDATE: problem.weights,
            WEIGHTS_IGNORED: partial(problem.trained, 1.0, 1.0),
            WEIGHTS_SWAPPED: partial(problem.trained, *problem.task_weights[::-1]),
        },
        given=f"The task weights are {problem.task_weights}.",
    )

"""The loss of direct preference optimization."""

import math

import torch
from torch import Tensor

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, expect_type, expect_unchanged, new_exercise
from autograder.checking.mistakes import GRAPH_CUT, INPUT_CHANGED
from autograder.lessons.language_model.common import TOLERANCE
from autograder.lessons.mistakes import LOSS_NOT_SCALAR, NAN_GRADIENT, VALUES_RIGHT_GRADIENT_WRONG

_NAMES = ("chosen", "rejected", "old_chosen", "old_rejected")
REFERENCE_TRAINED = Mistake(
    "reference-scores-trained",
    "A gradient flows into the scores of the reference model.",
    "The reference is the fixed point that you measure from. If it trains too, it can lower the loss by getting "
    "worse. Detach both of its scores.",
)

preference_loss = new_exercise(
    "preference_loss",
    hints=[
        "Work out the gain of the chosen answer and that of the rejected answer first. Each has the shape (B,).",
        "For a margin of -200, the sigmoid rounds to 0 before the logarithm sees it. `torch.nn.functional` has a "
        "function that does both steps in one.",
    ],
)


def _scores(draw: Draw, count: int) -> list[Tensor]:
    return [draw.uniform(count, low=-9, high=-2) for _ in _NAMES]


def _margins(scores: list[Tensor], beta: float) -> list[float]:
    return [beta * math.fsum([a, -b, -c, d]) for a, b, c, d in torch.stack(scores, dim=1).tolist()]


def _expect_loss(answer: Answer, scores: list[Tensor], beta: float) -> Tensor:
    losses = [max(-margin, 0) + math.log1p(math.exp(-abs(margin))) for margin in _margins(scores, beta)]
    with expect_unchanged(**dict(zip(_NAMES, scores, strict=True))):
        result = expect_type(answer(*scores, beta), Tensor)
    expect(result.dim() == 0, f"The result has the shape {tuple(result.shape)}.", LOSS_NOT_SCALAR)
    expect_close(result, scores[0].new_tensor(sum(losses) / len(losses)), given=f"`beta` was {beta}.")
    return result


def _expect_gradients(answer: Answer, scores: list[Tensor], beta: float, advice: str = "") -> None:
    wrong_gradient = VALUES_RIGHT_GRADIENT_WRONG.because(advice or VALUES_RIGHT_GRADIENT_WRONG.why)
    leaves = [score.requires_grad_() for score in scores]
    result = _expect_loss(answer, given := [leaf.clone() for leaf in leaves], beta)
    expect(all(one.requires_grad for one in given), "An input no longer requires a gradient.", INPUT_CHANGED)
    expect(result.requires_grad, "The result does not require a gradient.", GRAPH_CUT)
    found = dict(zip(_NAMES, torch.autograd.grad(result, leaves, materialize_grads=True), strict=True))
    pulls = [beta * (1 - math.tanh(margin / 2)) / 2 for margin in _margins(scores, beta)]
    pull = scores[0].new_tensor(pulls) / len(pulls)
    for name, wanted in (("chosen", -pull), ("rejected", pull)):
        expect(found[name].isfinite().all(), f"The gradient of `{name}` is not finite.", NAN_GRADIENT)
        is_right = (found[name] - wanted).norm() <= TOLERANCE * wanted.norm()
        expect(is_right, f"The gradient of `{name}` is wrong.", wrong_gradient)
    for name in _NAMES[2:]:
        expect(not found[name].any(), f"`{name}` gets a gradient.", REFERENCE_TRAINED)


@preference_loss.case("the loss is the mean over the pairs")
def mean_over_pairs(answer: Answer, draw: Draw) -> None:
    _expect_loss(answer, _scores(draw, draw.batch(4, 7)), draw.number(0.3, 0.7))


@preference_loss.case("gradients reach the model's scores, and not the reference's")
def gradients(answer: Answer, draw: Draw) -> None:
    for count in (draw.size(3, 6), 1):
        _expect_gradients(answer, _scores(draw, count), draw.number(0.1, 0.3))


@preference_loss.case("a model that equals its reference gets a gradient")
def at_the_start(answer: Answer, draw: Draw) -> None:
    _expect_loss(answer, _scores(draw, 3), 2.5)  # Many wrong formulas give the right value at 0.
    scores = [score.round() for score in _scores(draw, 3)[:2]]
    advice = "The margin is exactly 0 here. Autograd gives `abs` and `relu` the slope 0 at 0. Use `F.logsigmoid`."
    _expect_gradients(answer, [*scores, *(score.clone() for score in scores)], 0.5, advice)


@preference_loss.case("margins in the hundreds give the right loss and gradients")
def large_margins(answer: Answer, draw: Draw) -> None:
    scores = _scores(draw, 3)
    scores[0][0] -= 1600
    scores[1][1] -= 1500
    _expect_loss(answer, _scores(draw, 4), 0.5)  # One large margin can hide a wrong formula.
    _expect_gradients(answer, scores, draw.number(0.5, 0.6))

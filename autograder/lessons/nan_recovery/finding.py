"""Naming the tensors that hold a NaN or an infinity."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    OneOf,
    expect,
    expect_close,
    expect_type,
    expect_unchanged,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.nan_recovery.mistakes import NONE_GRADIENT_ERROR

INFINITY_MISSED = shared.INFINITY_MISSED
NAN_MISSED = shared.NAN_MISSED
NEGATIVE_INFINITY_MISSED = Mistake(
    "negative-infinity-missed",
    "You miss minus infinity.",
    "There are two infinities. `isfinite` is false for both.",
)
GRADIENTS_MISSED = Mistake(
    "gradients-missed",
    "Bad gradients are not in your list.",
    "A gradient is in its parameter's `.grad`. The tensors in `state_dict()` are detached and have none.",
)
BUFFERS_MISSED = Mistake(
    "buffers-missed",
    "Bad buffers are not in your list.",
    "`named_parameters()` leaves out buffers, such as BatchNorm's running statistics, and `state_dict()` "
    "leaves out some. `named_buffers()` has them all.",
)
ONLY_WHOLLY_BAD = Mistake(
    "only-wholly-bad",
    "You report a tensor only if all its values are bad.",
    "One bad value is enough. A tensor is good only if all its values are finite.",
)
ONLY_ONE = Mistake(
    "only-one",
    "Your list names only one of the bad tensors.",
    "Look at every tensor, add each bad one to the same list, and return it after the loops have ended.",
)
TOTAL_OVERFLOWED = shared.TOTAL_OVERFLOWED

find_nonfinite = Exercise(
    "find_nonfinite",
    errors=NONE_GRADIENT_ERROR,
    hints=[
        "There are three kinds of tensor to look at. Two methods of the model give you all of them, with names.",
        "A tensor is good if `isfinite` is true for all its values.",
        "Go through `named_parameters()`, and test each parameter and then its `.grad`, unless that is `None`. "
        "Then go through `named_buffers()`.",
    ],
)


def _model(draw: Draw) -> nn.Module:
    model = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)))
    model.register_buffer("scale", torch.ones(3), persistent=False)
    for parameter in draw.module(model).parameters():
        parameter.grad = draw.normal(*parameter.shape)
    return model


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    parameters = dict(model.named_parameters())
    gradients = {f"{name}.grad": p.grad for name, p in parameters.items() if p.grad is not None}
    return {name: t.detach() for name, t in (parameters | gradients | dict(model.named_buffers())).items()}


def _spoil(draw: Draw, model: nn.Module, values: dict[str, float]) -> None:
    for name, value in values.items():
        flat = _tensors(model)[name].view(-1)
        flat[draw.integer(0, len(flat) - 1)] = value


def _names(answer: Answer, model: nn.Module) -> list[str]:
    result = expect_type(answer(model), list)
    expect(all(isinstance(name, str) for name in result), "Each item of the result should be a name, as a `str`.")
    return sorted(result)


def _expect_names(answer: Answer, model: nn.Module, bad: list[str], mistakes: dict[Mistake, object]) -> None:
    expect_close(_names(answer, model), sorted(bad), "the result, sorted,", mistakes=mistakes)


@find_nonfinite.case("one NaN or infinity in a parameter is found")
def finds_each_value(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    nan, plus, minus, *whole, _ = draw.shuffled([name for name, _ in model.named_parameters()])
    _spoil(draw, model, {nan: math.nan, plus: math.inf, minus: -math.inf})
    # These two have no good value. Each holds both kinds, so that a test for either kind finds it.
    for name in whole:
        _tensors(model)[name].fill_(math.nan).view(-1)[0] = math.inf
    bad = [nan, plus, minus, *whole]
    mistakes: dict[Mistake, object] = {
        INFINITY_MISSED: sorted([nan, *whole]),
        NAN_MISSED: sorted([plus, minus, *whole]),
        NEGATIVE_INFINITY_MISSED: sorted([nan, plus, *whole]),
        ONLY_WHOLLY_BAD: sorted(whole),
        ONLY_ONE: OneOf(*([name] for name in bad)),
    }
    _expect_names(answer, model, bad, mistakes)


@find_nonfinite.case("bad gradients and buffers are found too")
def finds_each_kind(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    first, second, third, *_ = draw.shuffled([name for name, _ in model.named_parameters()])
    gradients = [f"{first}.grad", f"{second}.grad", f"{third}.grad"]
    buffers = ["1.0.running_mean", "1.0.running_var"]
    values = [math.nan, math.inf, -math.inf, math.nan, math.nan, math.inf]
    _spoil(draw, model, dict(zip([*gradients, first, *buffers], values, strict=True)))

    def without(*missed: list[str]) -> Callable[[], list[str]]:
        return lambda: sorted({first, *gradients, *buffers}.difference(*missed))

    found = _names(answer, model)
    mistakes = {GRADIENTS_MISSED: without(gradients), BUFFERS_MISSED: without(buffers)}
    if found == [first]:
        mistakes = {GRADIENTS_MISSED: without(gradients, buffers)}
    expect_close(found, without()(), "the result, sorted,", mistakes=mistakes)


@find_nonfinite.case("a frozen parameter counts, and so does a buffer that `state_dict()` leaves out")
def finds_the_unusual(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    frozen = draw.choice(["0.weight", "0.bias", "1.1.weight"])
    model.get_parameter(frozen).requires_grad_(False).grad = None
    _spoil(draw, model, {frozen: math.nan, "scale": math.nan})
    _expect_names(answer, model, [frozen, "scale"], {BUFFERS_MISSED: [frozen]})


@find_nonfinite.case("a healthy model gives an empty list, however large its values are")
def healthy(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    large = draw.choice(["0.weight", "1.1.weight"])
    _tensors(model)[large].fill_(3e38)
    _expect_names(answer, model, [], {TOTAL_OVERFLOWED: [large]})


@find_nonfinite.case("the model is left as it was")
def only_looks(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    _spoil(draw, model, dict.fromkeys(["0.weight", "0.bias.grad", "1.0.running_var"], math.nan))
    tensors = _tensors(model)
    with expect_unchanged(model=tensors):
        answer(model)
        tensors.clear()
        tensors.update(_tensors(model))

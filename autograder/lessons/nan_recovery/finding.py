"""Naming the tensors that hold a NaN or an infinity."""

import math

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    OneOf,
    expect,
    expect_close,
    expect_same_modes,
    expect_same_parameters,
    expect_type,
    expect_unchanged,
    new_exercise,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import INFINITY_MISSED, NAN_MISSED
from autograder.lessons.nan_recovery.mistakes import NONE_GRADIENT_ERROR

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
TOTAL_OVERFLOWED = shared.TOTAL_OVERFLOWED.because(
    "A sum, a norm or a change of dtype can overflow when the values are large. Test the values as they are, and "
    "set no limit on their size."
)
BAD_PARAMETERS_MISSED = Mistake(
    "bad-parameters-missed",
    "Bad parameters are not in your list.",
    "Test each parameter's own values as well as its gradient. `named_parameters()` also reaches nested modules.",
)
GRADIENT_HIDDEN = Mistake(
    "one-of-parameter-and-gradient",
    "When a parameter and its gradient are both bad, you name only one of them.",
    "They are two tensors with two names. Test each by itself: an `elif` or a `continue` skips the second test.",
)
NO_GRADIENT_SKIPPED = Mistake(
    "skipped-without-gradient",
    "You miss a bad parameter that has no gradient.",
    "When `.grad` is None, leave out only the test of the gradient. The parameter itself can still be bad.",
)
GRADIENT_MISNAMED = Mistake(
    "gradient-misnamed",
    "A bad gradient is in your list under another name.",
    'Its name is the name of its parameter plus `".grad"`.',
)
NAMED_TWICE = Mistake("named-twice", "A name is in your list more than once.", "Add each bad tensor once.")
SHORT_NAMES = shared.SHORT_NAMES.because(
    "`model.named_parameters()` and `model.named_buffers()` give the whole path to each tensor."
)
LEADING_DOT = shared.NAME_STARTS_WITH_DOT.because(
    "In `named_modules()` the model's own name is empty. `named_parameters()` and `named_buffers()` allow for that."
)
DTYPE_SKIPPED = Mistake(
    "dtype-skipped",
    "You miss bad values in a tensor that is not float32.",
    "Every float dtype can hold NaN. `isfinite` works on all dtypes, so no tensor needs to be left out.",
)
DTYPE_REFUSED = Mistake(
    "test-refuses-a-dtype",
    "Your test does not work for every dtype.",
    "A buffer can hold whole numbers, bools or bfloat16 numbers. `torch.isfinite` works on all of them.",
)
EMPTY_TENSOR = shared.NOTHING_SELECTED.because(
    "You asked for the largest or smallest value of an empty tensor. An empty tensor has no bad value. "
    "`all()` and `any()` work on it, and `max()` and `min()` do not."
)

find_nonfinite = new_exercise(
    "find_nonfinite",
    errors={
        **NONE_GRADIENT_ERROR,
        shared.TENSOR_AS_CONDITION: "Boolean value of Tensor with",
        EMPTY_TENSOR: r"input\.numel\(\) == 0|zero-size array|on an empty tensor",
        DTYPE_REFUSED: r"finfo\(\) requires|unsupported ScalarType|for '(Bool|Long)'|bool tensors|Got:? (Long|Bool)",
    },
    hints=[
        "There are three kinds of tensor to look at. Two methods of the model give you all of them, with names.",
        "A tensor is good if `isfinite` is true for all its values.",
        "Go through `named_parameters()`, and test each parameter and then its `.grad`, unless that is `None`. "
        "Then go through `named_buffers()`.",
    ],
)


def _model(draw: Draw) -> nn.Module:
    inputs, hidden, outputs = draw.sizes(3)
    model = nn.Sequential(nn.Linear(inputs, hidden), nn.Sequential(nn.BatchNorm1d(hidden), nn.Linear(hidden, outputs)))
    model.register_buffer("scale", torch.ones(3), persistent=False)
    model[1].register_buffer("table", draw.normal(inputs, outputs))
    for parameter in draw.module(model).parameters():
        parameter.grad = draw.normal(*parameter.shape)
    return model


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    parameters = dict(model.named_parameters())
    gradients = {f"{name}.grad": p.grad for name, p in parameters.items() if p.grad is not None}
    return {name: t.detach() for name, t in (parameters | gradients | dict(model.named_buffers())).items()}


def _spoil(draw: Draw, model: nn.Module, values: dict[str, float]) -> None:
    """Never the first value of a tensor that has several."""
    tensors = _tensors(model)
    for name, value in values.items():
        tensors[name][tuple(draw.integer(min(1, size - 1), size - 1) for size in tensors[name].shape)] = value


def _names(answer: Answer, model: nn.Module) -> list[str]:
    result = expect_type(answer(model), list)
    expect(all(isinstance(name, str) for name in result), "Each item of the result should be a name, as a `str`.")
    return sorted(result)


def _expect_names(found: list[str], bad: list[str], mistakes: dict[Mistake, object], given: str = "") -> None:
    if set(found) == set(bad):
        mistakes = {NAMED_TWICE: found}
    expect_close(found, sorted(bad), "the result, sorted,", mistakes=mistakes, given=given)


def _without(bad: list[str], *choices: list[str]) -> OneOf:
    return OneOf(*(sorted(set(bad).difference(missed)) for missed in choices))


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
        BAD_PARAMETERS_MISSED: [],
        SHORT_NAMES: sorted(name.rpartition(".")[2] for name in bad),
    }
    _expect_names(_names(answer, model), bad, mistakes)


@find_nonfinite.case("bad gradients and buffers are found too")
def finds_each_kind(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    both, *others = draw.shuffled([name for name, _ in model.named_parameters()])[:4]
    # Each list has a NaN, then plus infinity, then minus infinity.
    gradients, buffers = [f"{name}.grad" for name in others], ["1.0.running_mean", "1.0.running_var", "1.table"]
    for names in (gradients, buffers):
        _spoil(draw, model, dict(zip(names, [math.nan, math.inf, -math.inf], strict=True)))
    _spoil(draw, model, {both: math.nan, f"{both}.grad": math.nan})
    bad, every_gradient = [both, f"{both}.grad", *gradients, *buffers], [f"{both}.grad", *gradients]
    found = _names(answer, model)
    mistakes: dict[Mistake, object] = {
        GRADIENTS_MISSED: _without(bad, every_gradient, every_gradient + buffers),
        BUFFERS_MISSED: _without(bad, buffers),
        GRADIENT_HIDDEN: _without(bad, [both], [f"{both}.grad"]),
        INFINITY_MISSED: _without(bad, gradients[1:], buffers[1:], gradients[1:] + buffers[1:]),
        NEGATIVE_INFINITY_MISSED: _without(bad, gradients[2:], buffers[2:]),
        NAN_MISSED: _without(bad, every_gradient[:2], buffers[:1]),
    }
    rest = [name for name in found if name not in bad]
    if set(bad) - set(found) == set(every_gradient) and all(any(name in one for one in rest) for name in others):
        mistakes = {GRADIENT_MISNAMED: found}
    _expect_names(found, bad, mistakes)


@find_nonfinite.case("every tensor counts: frozen, unused, tied, of another dtype, or left out of `state_dict()`")
def finds_the_unusual(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    frozen, was_trained, unused, tied = draw.shuffled(["0.weight", "0.bias", "1.0.weight", "1.0.bias"])
    model.get_parameter(frozen).requires_grad_(False).grad = None
    model.get_parameter(was_trained).requires_grad_(False)
    model.get_parameter(unused).grad = None
    model.get_submodule("1.1").register_parameter("twin", model.get_parameter(tied))
    model.register_parameter("gain", nn.Parameter(draw.normal()))
    model.get_parameter("gain").grad = draw.normal()
    for name, dtype in [("narrow", torch.bfloat16), ("wide", torch.float64)]:
        model.get_submodule("0").register_buffer(name, draw.normal(3, dtype=dtype))
    bad = [frozen, f"{was_trained}.grad", unused, tied, "gain", "scale", "0.narrow", "0.wide"]
    _spoil(draw, model, dict.fromkeys(bad, math.nan))
    mistakes: dict[Mistake, object] = {
        BUFFERS_MISSED: _without(bad, ["scale"], ["scale", "0.narrow", "0.wide"]),
        shared.FROZEN_SKIPPED: _without(bad, bad[:1], bad[1:2], bad[:2]),
        NO_GRADIENT_SKIPPED: _without(bad, [frozen, unused]),
        shared.ROOT_MISSED.because("It can have tensors of its own."): _without(bad, ["gain", "scale"], ["gain"]),
        LEADING_DOT: sorted(name if "." in name else f".{name}" for name in bad),
        DTYPE_SKIPPED: _without(bad, ["0.narrow"], ["0.wide"], ["0.narrow", "0.wide"]),
    }
    found = [name for name in _names(answer, model) if name != "1.1.twin"]
    _expect_names(found, bad, mistakes, f"`{tied}` has the second name `1.1.twin`, which the check ignores.")


@find_nonfinite.case("a healthy model gives an empty list, whatever the size and the dtype of its values")
def healthy(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    large = {"0.weight": 3e38, "1.1.weight.grad": -3e38, "1.table": torch.finfo(torch.float32).max, "wide": 1e300}
    model.register_buffer("wide", draw.normal(2, dtype=torch.float64))
    model.register_buffer("mask", draw.normal(3) > 0)
    model.register_buffer("empty", draw.normal(0))
    model.register_buffer("absent", None)
    tensors = _tensors(model)
    for name, value in large.items():
        tensors[name].fill_(value)
    found = _names(answer, model)
    _expect_names(found, [], {TOTAL_OVERFLOWED: found} if set(found) <= set(large) else {})


@find_nonfinite.case("the model is left as it was")
def only_looks(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    _spoil(draw, model, dict.fromkeys(["0.weight", "0.bias.grad", "1.0.running_var"], math.nan))
    tensors = _tensors(model)
    model.get_submodule("1.0").eval()
    with expect_unchanged(model=tensors), expect_same_modes(model), expect_same_parameters(model):
        answer(model)
        tensors.clear()
        tensors.update(_tensors(model))

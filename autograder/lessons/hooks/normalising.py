"""A full backward hook that edits the gradients for a layer's inputs."""

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, expect_follows_device, expect_unchanged
from autograder.lessons.hooks.exercise import HookExercise
from autograder.lessons.hooks.mistakes import EDIT_LOST, GRADIENT_EDITED_IN_PLACE, LEGACY_ERROR, LEGACY_HOOK
from autograder.lessons.hooks.models import Net, batch
from autograder.lessons.hooks.traces import expect_no_trace, remove, run_failing_passes, used_legacy_hook

EACH_ALONE = Mistake(
    "each-input-alone",
    "Each input's gradient sums to 1 by itself.",
    "Add up all the gradients first, and divide each of them by that one total.",
)
TOTAL_OF_SIZES = Mistake(
    "absolute-total",
    "You divided by an absolute value.",
    "The gradients sum to 1 only if the total keeps its sign, and so does each entry in it.",
)
NEGATIVE_SKIPPED = Mistake(
    "negative-total-skipped",
    "The gradients stay as they are when their total is negative.",
    "Only a total of zero is a special case. A negative total can be divided by.",
)
DIVIDED_BY_ZERO = Mistake(
    "divided-by-zero",
    "A total of zero made the gradients infinite or NaN.",
    "Gradients of opposite signs can cancel. Test the total before you divide by it.",
)
SMALL_TOTAL = Mistake(
    "small-total",
    "The gradients do not sum to 1 when their total is very small.",
    "Real gradients can be that small. Only a total of exactly zero is a special case, so use no threshold and add "
    "no epsilon.",
)
RETURNED_A_GENERATOR = Mistake(
    "returned-a-generator",
    "Your hook returned a generator, not a tuple.",
    "`(... for ... in ...)` makes a generator. Write `tuple(... for ... in ...)`.",
)
NONE_NOT_HANDLED = Mistake(
    "none-not-handled",
    "Your hook used `None` as if it were a tensor.",
    "`grad_input` has `None` for each input that is not a tensor. Skip it in the total, and keep it in its place.",
)
WRONG_LENGTH = Mistake(
    "wrong-length",
    "Your hook did not return one item for each input.",
    "The tuple replaces `grad_input`, so it must be just as long. Keep each `None` in its place.",
)

normalise_gradients = HookExercise(
    "normalise_gradients",
    errors={
        NONE_NOT_HANDLED: r"'NoneType' object has no attribute|unsupported operand.*'NoneType'|not NoneType",
        WRONG_LENGTH: "invalid number of grad_input",
        RETURNED_A_GENERATOR: "'generator' has no len",
        **LEGACY_ERROR,
    },
    hints=[
        "A full backward hook can return a tuple, which replaces `grad_input`.",
        "First add up the entries of every gradient that is not `None`. If that total is zero, return nothing.",
        "Build a new tuple of the same length: `None` stays `None`, and each tensor is divided with `/`, not `/=`.",
    ],
)


class _Weighted(nn.Module):
    """The gradient for input i is the arriving gradient times `weight[i]`."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.stack([w * x for w, x in zip(self.weight, inputs, strict=True)]).sum(0)


class _Scale(nn.Module):
    def forward(self, factor: float, x: Tensor) -> Tensor:
        return factor * x


class _Add(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b


def _pass(layer: nn.Module, arriving: Tensor, needed: list[bool]) -> list[Tensor | None]:
    """Sends `arriving` back through the layer, from inputs of ones, and returns their gradients."""
    inputs = [torch.ones_like(arriving).requires_grad_(need) for need in needed]
    layer(*inputs).backward(arriving)
    return [x.grad for x in inputs]


def _divided(plain: list[Tensor]) -> list[Tensor]:
    total = torch.stack(plain).sum()
    return [gradient / total for gradient in plain]


def _arriving(draw: Draw) -> Tensor:
    """Its sum is far from zero, and one entry is negative."""
    arriving = draw.uniform(2, 3, low=1, high=2)
    arriving[0, 1] *= -1
    return arriving


_WHAT = "the inputs' gradients"


@normalise_gradients.case("in every backward pass, the gradients for all the inputs together sum to 1")
def sums_to_one(answer: Answer, draw: Draw) -> None:
    for count in (2, 1, 3):
        layer = _Weighted(draw.uniform(count, low=1, high=2))
        _handle = answer(layer)
        expect(not used_legacy_hook(layer), "The layer has a backward hook that is not a full one.", LEGACY_HOOK)
        for _ in range(2):
            arriving = _arriving(draw)
            plain = [w * arriving for w in layer.weight.detach()]
            expect_close(
                _pass(layer, arriving.clone(), [True] * count),
                _divided(plain),
                _WHAT,
                mistakes={
                    EDIT_LOST: plain,
                    EACH_ALONE: [gradient / gradient.sum() for gradient in plain],
                    TOTAL_OF_SIZES: [gradient / torch.stack(plain).abs().sum() for gradient in plain],
                },
            )


@normalise_gradients.case("no other gradient changes")
def nothing_else_changes(answer: Answer, draw: Draw) -> None:
    layer, add, arriving = _Weighted(draw.uniform(2, low=1, high=2)), _Add(), _arriving(draw)
    _handles = answer(layer), answer(add)
    _pass(layer, arriving.clone(), [True, True])
    expect_close(layer.weight.grad, arriving.sum().expand(2), "the gradient of the layer's own weight")
    # A sum hands the arriving tensor itself to both inputs.
    with expect_unchanged(GRADIENT_EDITED_IN_PLACE, grad_output=arriving):
        _pass(add, arriving, [True, True])


@normalise_gradients.case("an input that is not a tensor, or needs no gradient, is left out")
def input_without_gradient(answer: Answer, draw: Draw) -> None:
    layer, arriving = _Weighted(draw.uniform(3, low=1, high=2)), _arriving(draw)
    _handle = answer(layer)
    expected = _divided([w * arriving for w in layer.weight.detach()[1:]])
    found = _pass(layer, arriving.clone(), [False, True, True])
    expect_close(found, [None, *expected], _WHAT, given="The first of three inputs needs no gradient.")

    scale, x = _Scale(), torch.ones_like(arriving, requires_grad=True)
    _handle = answer(scale)
    scale(2.0, x).backward(arriving.clone())
    expect_close(x.grad, arriving / arriving.sum(), "`x.grad`", given="The call is `layer(2.0, x)`.")


@normalise_gradients.case("a negative or very small total is divided by, and a total of zero changes nothing")
def unusual_totals(answer: Answer, draw: Draw) -> None:
    # Whole numbers add up to exactly zero in any order, on any device.
    arriving = draw.distinct(2, 3)
    layer = _Weighted(arriving.new_tensor([1, -3]))
    _handle = answer(layer)
    plain = [arriving, -3 * arriving]
    expect_close(
        _pass(layer, arriving.clone(), [True, True]),
        _divided(plain),
        _WHAT,
        mistakes={NEGATIVE_SKIPPED: plain, TOTAL_OF_SIZES: [-gradient for gradient in _divided(plain)]},
        given="The total is negative.",
    )

    layer = _Weighted(arriving.new_tensor([2, -2]))
    _handle = answer(layer)
    found = _pass(layer, arriving.clone(), [True, True])
    finite = all(gradient is None or gradient.isfinite().all() for gradient in found)
    expect(finite, "The two inputs have opposite gradients, which should pass unchanged.", DIVIDED_BY_ZERO)
    expect_close(found, [2 * arriving, -2 * arriving], _WHAT, given="The total is zero.")

    layer, tiny = _Weighted(arriving.new_ones(1)), arriving * 2.0**-70
    _handle = answer(layer)
    expect_close(
        _pass(layer, tiny.clone(), [True]),
        _divided([arriving]),
        _WHAT,
        mistakes={SMALL_TOTAL: [tiny]},  # Any result that is nearly zero matches.
        given=f"The total is {tiny.sum().item():.1e}.",
    )


@normalise_gradients.case("`remove()` on the handle leaves no trace, even after a pass that failed")
def no_trace(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(Net()), batch(draw).requires_grad_()
    with expect_no_trace(model, x, backward=True):
        handle = answer(model.head)
        model(x).sum().backward()
        run_failing_passes(model, x)
        remove(handle)


@normalise_gradients.case("it works on any device")
def any_device(answer: Answer, draw: Draw) -> None:
    weight, arriving = draw.uniform(2, low=1, high=2).cpu(), _arriving(draw).cpu()

    def call(device: torch.device) -> object:
        layer = _Weighted(weight.to(device))
        _handle = answer(layer)
        return _pass(layer, arriving.to(device), [True, True])

    expect_follows_device(call)

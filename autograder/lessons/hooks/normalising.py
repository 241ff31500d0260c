"""A full backward hook that edits the gradients for a layer's inputs."""

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, expect_follows_device, expect_unchanged
from autograder.checking.expectations import otherwise
from autograder.lessons.hooks.exercise import hook_exercise
from autograder.lessons.hooks.mistakes import (
    EDIT_LOST,
    GRADIENT_EDITED_IN_PLACE,
    LEGACY_ERROR,
    LEGACY_HOOK,
    RAN_ONCE_ONLY,
)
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
NEGATIVE_WRONG = Mistake(
    "negative-total-wrong",
    "Your hook is right for a positive total, but not for a negative one.",
    "Divide by the total as it is. `clamp(min=...)` and `max(...)` turn a negative total into a tiny positive one.",
)
ZERO_CHANGED = Mistake(
    "zero-total-changed",
    "The gradients do not pass unchanged when their total is zero.",
    "Return `None` from the hook in that case. An epsilon in the divisor makes them huge, and zeros throw them away.",
)
ZERO_PART = Mistake(
    "zero-tested-for-each-input",
    "Your hook is wrong when one input's gradient sums to zero, but the total does not.",
    "Only the one total of all the gradients decides whether to divide.",
)
SAME_SHAPES = Mistake(
    "same-shapes-assumed",
    "Your hook works only if the inputs' shapes fit together.",
    "`stack`, `cat` and `+` need shapes that fit, and `+` repeats the smaller tensor. Reduce each gradient to one "
    "number first, and then add those numbers.",
)
WEIGHT_GRADIENT_CHANGED = Mistake(
    "weight-gradient-changed",
    "Your hook changes the gradient of the layer's own weight.",
    "Only the gradients for the inputs change. Return a new `grad_input` from a full backward hook. A backward "
    "pre-hook changes `grad_output`, from which the weight's gradient is computed too.",
)
NONE_MISPLACED = Mistake(
    "left-out-input-mishandled",
    "Your hook is wrong when one of the inputs has no gradient.",
    "Leave only that input out of the total, and keep its `None` in its place. The other gradients are still divided.",
)

normalise_gradients = hook_exercise(
    "normalise_gradients",
    errors={
        NONE_NOT_HANDLED: r"'NoneType' object has no attribute|unsupported operand.*'NoneType'|not NoneType",
        WRONG_LENGTH: "invalid number of grad_input",
        RETURNED_A_GENERATOR: "'generator' has no len",
        SAME_SHAPES: "stack expects each tensor|must have same number of dim",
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
        first, *others = (w * x for w, x in zip(self.weight, inputs, strict=True))
        return sum(others, first)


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
    arriving = draw.uniform(*draw.sizes(2, 4, 7), low=1, high=2)
    arriving[0, 1] *= -1
    return arriving


_WHAT = "the inputs' gradients"


@normalise_gradients.case("in every backward pass, the gradients for all the inputs together sum to 1")
def sums_to_one(answer: Answer, draw: Draw) -> None:
    for count in (3, 1):
        layer = _Weighted(draw.uniform(count, low=1, high=2))
        _handle = answer(layer)
        expect(not used_legacy_hook(layer), "The layer has a backward hook that is not a full one.", LEGACY_HOOK)
        for mistake in (None, RAN_ONCE_ONLY) if count > 1 else (None,):
            arriving = _arriving(draw)
            plain = [w * arriving for w in layer.weight.detach()]
            mistakes = {
                EDIT_LOST: plain,
                EACH_ALONE: [gradient / gradient.sum() for gradient in plain],
                TOTAL_OF_SIZES: [gradient / torch.stack(plain).abs().sum() for gradient in plain],
            }
            with otherwise(mistake):
                found = _pass(layer, arriving.clone(), [True] * count)
                expect_close(found, _divided(plain), _WHAT, mistakes=None if mistake else mistakes)


@normalise_gradients.case("no other gradient changes")
def nothing_else_changes(answer: Answer, draw: Draw) -> None:
    layer, add, arriving = _Weighted(draw.uniform(2, low=1, high=2)), _Add(), _arriving(draw)
    _handles = answer(layer), answer(add)
    _pass(layer, arriving.clone(), [True, True])
    with otherwise(WEIGHT_GRADIENT_CHANGED):
        expect_close(layer.weight.grad, arriving.sum().expand(2), "the gradient of the layer's own weight")
    # A sum hands the arriving tensor itself to both inputs.
    with expect_unchanged(GRADIENT_EDITED_IN_PLACE, grad_output=arriving):
        found = _pass(add, arriving, [True, True])
    expect_close(found, _divided([arriving, arriving]), _WHAT, given="The layer adds its two inputs.")


@normalise_gradients.case("a negative or very small total is divided by, and a total of zero changes nothing")
def unusual_totals(answer: Answer, draw: Draw) -> None:
    # Whole numbers add up to exactly zero in any order, on any device.
    arriving = draw.distinct(*draw.sizes(2))

    def through(weights: list[float], given: Tensor = arriving) -> list[Tensor | None]:
        layer = _Weighted(given.new_tensor(weights))
        _handle = answer(layer)
        return _pass(layer, given.clone(), [True] * len(weights))

    expect_close(through([1, 3]), _divided([arriving, 3 * arriving]), _WHAT)
    plain = [arriving, -3 * arriving]
    with otherwise(NEGATIVE_WRONG):
        expect_close(
            through([1, -3]),
            _divided(plain),
            _WHAT,
            mistakes={NEGATIVE_SKIPPED: plain, TOTAL_OF_SIZES: [-gradient for gradient in _divided(plain)]},
            given="The total is negative.",
        )

    found = through([2, -2])
    finite = all(gradient is None or gradient.isfinite().all() for gradient in found)
    expect(finite, "The two inputs have opposite gradients, which should pass unchanged.", DIVIDED_BY_ZERO)
    with otherwise(ZERO_CHANGED):
        expect_close(found, [2 * arriving, -2 * arriving], _WHAT, given="The total is zero.")
    with otherwise(ZERO_PART):
        expect_close(through([0, 2]), _divided([0 * arriving, arriving]), _WHAT, given="The first gradient is zero.")

    tiny = arriving * 2.0**-120
    with otherwise(SMALL_TOTAL):
        given = f"The total is {tiny.sum().item():.1e}."
        expect_close(through([1, 3], tiny / 4), _divided([arriving, 3 * arriving]), _WHAT, given=given)


@normalise_gradients.case("the inputs may differ in shape, and one that is no tensor or needs no gradient is left out")
def input_without_gradient(answer: Answer, draw: Draw) -> None:
    layer, arriving = _Weighted(draw.uniform(3, low=1, high=2)), _arriving(draw)
    plain = [w * arriving for w in layer.weight.detach()]
    _handle = answer(layer)
    expect_close(_pass(layer, arriving.clone(), [True] * 3), _divided(plain), _WHAT)

    layer = _Weighted(layer.weight.detach().to(draw.device_for(torch.float64), torch.float64))
    _handle, wide = answer(layer), arriving.to(layer.weight)
    inputs = [wide.new_ones(shape, requires_grad=True) for shape in (wide.shape[1:], wide.shape, (1,))]
    layer(*inputs).backward(wide.clone())
    with otherwise(SAME_SHAPES):
        expect_close(
            [x.grad for x in inputs],
            [one.to(wide).sum_to_size(x.shape) for one, x in zip(_divided(plain), inputs, strict=True)],
            _WHAT,
            tolerance=1e-4,
            given=f"The inputs have the shapes {[tuple(x.shape) for x in inputs]}.",
        )

    layer = _Weighted(layer.weight.detach().to(arriving))
    _handle = answer(layer)
    found = _pass(layer, arriving.clone(), [False, True, True])
    with otherwise(NONE_MISPLACED):
        expect_close(found, [None, *_divided(plain[1:])], _WHAT, given="The first of three inputs needs no gradient.")

    scale, x = _Scale(), torch.ones_like(arriving, requires_grad=True)
    _handle = answer(scale)
    scale(2.0, x).backward(arriving.clone())
    with otherwise(NONE_MISPLACED):
        expect_close(x.grad, arriving / arriving.sum(), "`x.grad`", given="The call is `layer(2.0, x)`.")


@normalise_gradients.case("`remove()` on the handle leaves no trace, even after a pass that failed")
def no_trace(answer: Answer, draw: Draw) -> None:
    model = Net(draw)
    x = batch(draw, model.inputs).requires_grad_()
    with expect_no_trace(model, x, backward=True, stores=True):
        handle = answer(model.head)
        model(x).sum().backward()
        run_failing_passes(model, x)
        remove(handle)


@normalise_gradients.case("it works on any device")
def any_device(answer: Answer, draw: Draw) -> None:
    weight, arriving = draw.uniform(2, low=1, high=2).cpu(), _arriving(draw).cpu().contiguous()

    def call(device: torch.device) -> object:
        layer = _Weighted(weight.to(device))
        _handle = answer(layer)
        return _pass(layer, arriving.to(device), [True, True])

    expect_follows_device(call)

"""What clearing does to `.grad`, and why None is not the same as zeros."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD, Optimizer

from autograder.checking import Answer, Draw, Exercise, Mistake, expect, expect_close, expect_unchanged, fail
from autograder.checking.mistakes import GRADIENT_IS_NONE, SCALAR_SLICED
from autograder.lessons import mistakes as shared
from autograder.lessons.oracles import weights
from autograder.lessons.zero_grad.training import Problem

TENSOR_AS_CONDITION = shared.TENSOR_AS_CONDITION.because(
    "`if tensor:` asks about the values, and is an error for more than one. To ask whether there is a gradient, "
    "write `is None` or `is not None`."
)
ZEROS_NOT_NONE = Mistake(
    "zeros-not-none",
    "A gradient is zeros where it should be None.",
    "An optimizer skips a parameter whose gradient is None. With zeros it still applies momentum and weight decay.",
)
NONE_NOT_ZEROS = Mistake(
    "none-not-zeros",
    "A gradient is None where it should be zeros.",
    "With `set_to_none=False` the caller wants to keep each gradient tensor, filled with zeros.",
)
GRADIENT_REPLACED = Mistake(
    "gradient-replaced",
    "You made a new tensor of zeros, and did not fill the old one.",
    "Other code may still use the old tensor's memory. Methods that end in `_` change a tensor in place.",
)
WEIGHTS_CHANGED = Mistake(
    "weights-changed",
    "Your code changed the parameter, not only its gradient.",
    "`parameter` and `parameter.data` are the weights. The gradient is `parameter.grad`.",
)
NAN_SURVIVES = Mistake(
    "nan-survives",
    "A NaN or an infinity in the gradient survives your clearing.",
    "NaN times 0 is NaN, and so is inf minus inf. Write zeros over the values; do not compute them.",
)
FROZEN_SKIPPED = shared.FROZEN_SKIPPED.because(
    "Such a parameter can still hold a gradient from earlier, and an optimizer would go on applying it."
)

clear_gradients = Exercise(
    "clear_gradients",
    errors={
        GRADIENT_IS_NONE: r"NoneType' (object has no attribute '(zero_|data|fill_|detach_?|mul_|copy_)'"
        r"|and|object does)"
        r"|zeros_like.*not NoneType",
        TENSOR_AS_CONDITION: "Boolean value of Tensor",
        SCALAR_SLICED: "IndexError: .*0-dim tensor",
    },
    hints=[
        "Loop over the parameters once. There are three situations: no gradient, a gradient to drop, and a "
        "gradient to fill.",
        "`.grad` is an ordinary attribute, so you can compare it with None and assign None to it.",
        "The tensor method `zero_` fills a tensor with zeros in place.",
    ],
)


def _with_gradients(draw: Draw) -> nn.Module:
    model = draw.module(nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2)))
    for parameter in model.parameters():
        parameter.grad = draw.normal(*parameter.shape)
    return model


@contextmanager
def _by_hand(model: nn.Module) -> Iterator[None]:
    def refuse(*_: object, **__: object) -> None:
        fail("Your code called PyTorch's own `zero_grad`. This exercise asks you to do its work by hand.")

    flags = [parameter.requires_grad for parameter in model.parameters()]
    with (
        mock.patch.object(Optimizer, "zero_grad", refuse),
        mock.patch.object(nn.Module, "zero_grad", refuse),
        expect_unchanged(WEIGHTS_CHANGED, model=model),
    ):
        yield
    expect([p.requires_grad for p in model.parameters()] == flags, "Your code changed a parameter's `requires_grad`.")


def _expect_none(model: nn.Module, names: list[str], given: str) -> None:
    for name in names:
        what = f"`{name}.grad`"
        parameter = model.get_parameter(name)
        zeros = {ZEROS_NOT_NONE: torch.zeros_like(parameter)}
        expect_close(parameter.grad, None, what, mistakes=zeros, given=given)


@clear_gradients.case("by default, every gradient becomes None")
def drops_gradients(answer: Answer, draw: Draw) -> None:
    model = _with_gradients(draw)
    with _by_hand(model):
        answer(model.parameters())
    _expect_none(model, list(weights(model)), "The check called `clear_gradients(model.parameters())`.")


@clear_gradients.case("with `set_to_none=False`, each gradient tensor stays and holds zeros")
def fills_gradients(answer: Answer, draw: Draw) -> None:
    model = _with_gradients(draw)
    # A view keeps the old memory, also if the answer assigns to `.grad.data`.
    before = [None if p.grad is None else p.grad.detach() for p in model.parameters()]
    with _by_hand(model):
        answer(model.parameters(), set_to_none=False)
    for (name, parameter), old in zip(model.named_parameters(), before, strict=True):
        what, given = f"`{name}.grad`", "The check passed `set_to_none=False`."
        expect_close(parameter.grad, torch.zeros_like(parameter), what, mistakes={NONE_NOT_ZEROS: None}, given=given)
        kept = old is not None and not old.any()
        expect(kept, f"The memory that {what} used before the call still holds the old values.", GRADIENT_REPLACED)


@clear_gradients.case("a parameter that has no gradient keeps None, in both modes")
def leaves_none(answer: Answer, draw: Draw) -> None:
    for set_to_none in (True, False):
        model = _with_gradients(draw)
        model.get_parameter("0.bias").grad = None
        with _by_hand(model):
            answer(model.parameters(), set_to_none=set_to_none)
        _expect_none(model, ["0.bias"], f"`0.bias` had no gradient, and `set_to_none` was {set_to_none}.")
        later = model.get_parameter("1.bias").grad
        expect(later is None or not later.any(), "`0.bias` had no gradient. `1.bias`, after it, was not cleared.")


@clear_gradients.case("NaN and infinity are cleared too")
def clears_nan(answer: Answer, draw: Draw) -> None:
    model = draw.module(nn.Linear(2, 1, bias=False))
    model.weight.grad = torch.tensor([[torch.nan, torch.inf]], device=draw.device)
    with _by_hand(model):
        answer([model.weight], set_to_none=False)
    expect_close(
        model.weight.grad,
        torch.zeros_like(model.weight),
        "the gradient",
        mistakes={NAN_SURVIVES: torch.full_like(model.weight, torch.nan)},
        given="The gradient was `[[nan, inf]]`, and `set_to_none` was False.",
    )


@clear_gradients.case("it clears any parameter: also a single number, and one that is no longer trained")
def clears_any_parameter(answer: Answer, draw: Draw) -> None:
    for set_to_none in (True, False):
        model = nn.ParameterDict({"number": draw.normal(), "frozen": draw.normal(2)})
        for parameter in model.values():
            parameter.grad = torch.ones_like(parameter)
        model["frozen"].requires_grad = False
        with _by_hand(model):
            answer(model.parameters(), set_to_none=set_to_none)
        number, frozen = (model[name].grad is None or not model[name].grad.any() for name in ("number", "frozen"))
        expect(number, "The gradient of a parameter of shape `()` was not cleared.")
        expect(frozen, "A parameter with `requires_grad=False` still has its gradient.", FROZEN_SKIPPED)


OLD_GRADIENT_KEPT = Mistake(
    "old-gradient-kept",
    "The frozen layer still has its last gradient.",
    "The optimizer does not look at `requires_grad`. It updates every parameter whose `.grad` is not None.",
)
STILL_REQUIRES_GRAD = shared.STILL_REQUIRES_GRAD

freeze_mid_run = Exercise(
    "freeze_mid_run",
    errors={
        GRADIENT_IS_NONE: clear_gradients.errors[GRADIENT_IS_NONE],
        TENSOR_AS_CONDITION: "Boolean value of",
    },
    hints=[
        "Two things can move the layer: a gradient that arrives later, and the gradient that it has now.",
        "`requires_grad` stops the first. For the second, think about which value of `.grad` makes an "
        "optimizer skip a parameter.",
    ],
)


def _expect_frozen(answer: Answer, draw: Draw, layer: nn.Module, *, has_gradients: bool, flag_off: str = "") -> None:
    """Trains for a step, freezes `layer` in the middle of the next, and trains on."""
    problem = Problem(draw, [4] * 3, nn.Sequential(nn.Linear(3, 3), layer))
    model, (first, *later) = problem.model, problem.batches
    optimizer = SGD(model.parameters(), lr=problem.rate, momentum=0.9, weight_decay=0.1)
    mse_loss(model(first[0]), first[1]).backward()
    optimizer.step()
    optimizer.zero_grad()
    if has_gradients:
        mse_loss(model(first[0]), first[1]).backward()
    if flag_off:
        layer.get_parameter(flag_off).requires_grad = False

    frozen = weights(layer)
    with expect_unchanged(WEIGHTS_CHANGED, layer=layer):
        answer(layer)
    for name, parameter in layer.named_parameters():
        expect(not parameter.requires_grad, f"`{name}.requires_grad` is still True.", STILL_REQUIRES_GRAD)
    left = [parameter.grad for parameter in layer.parameters() if parameter.grad is not None]
    mistake = OLD_GRADIENT_KEPT if any(gradient.any() for gradient in left) else ZEROS_NOT_NONE

    for x, y in later:
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        mse_loss(model(x), y).backward()
    given = "The check called your function, and went on training with momentum and weight decay."
    if flag_off:
        given = f"`{flag_off}` had a gradient, and its `requires_grad` was already False. {given}"
    moved = {mistake: weights(layer)} if left else {}
    expect_close(weights(layer), frozen, "the frozen layer", mistakes=moved, tolerance=0, given=given)


@freeze_mid_run.case("a layer that has no gradients at that moment stops moving")
def freezes_after_clearing(answer: Answer, draw: Draw) -> None:
    _expect_frozen(answer, draw, nn.Linear(3, 2), has_gradients=False)


@freeze_mid_run.case("a layer that is frozen between `backward()` and `step()` stops at once")
def freezes_before_step(answer: Answer, draw: Draw) -> None:
    _expect_frozen(answer, draw, nn.Linear(3, 2), has_gradients=True)


@freeze_mid_run.case("it freezes every parameter of a block with nested modules")
def freezes_a_block(answer: Answer, draw: Draw) -> None:
    block = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Tanh(), nn.Sequential(nn.Linear(3, 2)))
    _expect_frozen(answer, draw, block, has_gradients=True)


@freeze_mid_run.case("a parameter whose `requires_grad` is already False stops too")
def freezes_a_half_frozen_layer(answer: Answer, draw: Draw) -> None:
    _expect_frozen(answer, draw, nn.Linear(3, 2), has_gradients=True, flag_off="bias")

"""What clearing does to `.grad`, and why None is not the same as zeros."""

from collections.abc import Collection, Iterable
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_unchanged,
    fail,
    new_exercise,
    shares_memory,
)
from autograder.checking.mistakes import GRADIENT_IS_NONE, PARAMETER_REPLACED, REQUIRES_GRAD_CHANGED, SCALAR_SLICED
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import NEEDS_A_LIST
from autograder.lessons.oracles import weights
from autograder.lessons.zero_grad.mistakes import GRAPH_ERRORS
from autograder.lessons.zero_grad.training import expect_nothing

TENSOR_AS_CONDITION = shared.TENSOR_AS_CONDITION.because(
    "`if tensor:` asks about the values, and is an error for more than one. To ask whether there is a gradient, "
    "write `is None` or `is not None`."
)
ZEROS_NOT_NONE = shared.ZEROS_NOT_NONE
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
NAN_SURVIVES = shared.NAN_SURVIVES.because(
    "It is still in the gradient after your clearing. NaN times 0 is NaN, and so is inf minus inf. Write "
    "zeros over the values; do not compute them."
)
FROZEN_SKIPPED = shared.FROZEN_SKIPPED.because(
    "Such a parameter can still hold a gradient from earlier, and an optimizer would go on applying it."
)
ZERO_GRAD_CALLED = Mistake(
    "zero-grad-called",
    "Your code called PyTorch's own `zero_grad`.",
    "This exercise asks you to do its work by hand.",
)
GRADIENT_IS_A_NUMBER = Mistake(
    "gradient-not-a-tensor",
    "You assigned a value that a gradient cannot have.",
    "`.grad` takes a tensor or None, and `.grad.data` only a tensor. To get zeros, fill the tensor that is there.",
)
NOTHING_CLEARED = Mistake(
    "nothing-cleared",
    "Every gradient still has its old values.",
    "Assigning to a variable of your own does not reach `parameter.grad`. Neither does a method that returns a new "
    "tensor, or one that you name and do not call.",
)
CLEARING_STOPS_EARLY = Mistake(
    "clearing-stops-early",
    "The clearing stops before the last parameters.",
    "Look for a `return` or a `break` inside the loop. `continue` goes on to the next parameter.",
)

clear_gradients = new_exercise(
    "clear_gradients",
    errors={
        GRADIENT_IS_NONE: GRAPH_ERRORS[GRADIENT_IS_NONE],
        NEEDS_A_LIST: "'generator' (has no len|object is not (subscriptable|reversible))",
        GRADIENT_IS_A_NUMBER: "assigned grad expected to be a Tensor or None|data has to be a tensor",
        WEIGHTS_CHANGED: "a leaf Variable that requires grad is being used in an in-place",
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
    inputs, hidden, outputs = draw.sizes(3)
    model = draw.module(nn.Sequential(nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)))
    for parameter in model.parameters():
        parameter.grad = draw.normal(*parameter.shape).contiguous()
    return model


def _by_hand(answer: Answer, model: nn.Module, parameters: Iterable[Tensor], **options: bool) -> None:
    def refuse(*_: object, **__: object) -> None:
        fail("The check saw a call of `zero_grad`.", ZERO_GRAD_CALLED)

    flags = [parameter.requires_grad for parameter in model.parameters()]
    with (
        mock.patch.object(Optimizer, "zero_grad", refuse),
        mock.patch.object(nn.Module, "zero_grad", refuse),
        expect_unchanged(WEIGHTS_CHANGED, model=model),
    ):
        result = answer(parameters, **options)
    same = [parameter.requires_grad for parameter in model.parameters()] == flags
    expect(same, "Clearing should change only `.grad`.", REQUIRES_GRAD_CHANGED)
    if not any(map(_has_values, model.parameters())):
        expect_nothing(result)


def _has_values(parameter: Tensor) -> bool:
    return parameter.grad is not None and bool(parameter.grad.any())


def _clear_all(answer: Answer, model: nn.Module, given: str, **options: bool) -> None:
    """Calls the answer with a generator, and names the ways of leaving gradients as they were."""
    held = dict(model.named_parameters())
    old = {name: parameter.grad.clone() for name, parameter in held.items() if parameter.grad is not None}
    _by_hand(answer, model, model.parameters(), **options)
    kept = [name for name in old if (now := held[name].grad) is not None and now.equal(old[name])]
    if not kept:
        return
    evidence = f"{given} These still have their old gradients: `{'`, `'.join(kept)}`."
    for name, gradient in old.items():
        held[name].grad = gradient
    _by_hand(answer, model, list(model.parameters()), **options)
    expect(any(map(_has_values, held.values())), f"{evidence} With a list, your code clears them.", NEEDS_A_LIST)
    expect(len(kept) < len(held), evidence, NOTHING_CLEARED)
    fail(evidence, CLEARING_STOPS_EARLY if kept == list(old)[-len(kept) :] else None)


def _expect_none(model: nn.Module, names: Iterable[str], given: str) -> None:
    for name in names:
        parameter = model.get_parameter(name)
        zeros = {ZEROS_NOT_NONE: torch.zeros_like(parameter)}
        expect_close(parameter.grad, None, f"`{name}.grad`", mistakes=zeros, given=given)


def _expect_zeros(parameter: Tensor, name: str, given: str) -> None:
    mistakes = {NONE_NOT_ZEROS: None}
    expect_close(
        parameter.grad, torch.zeros_like(parameter), f"`{name}.grad`", mistakes=mistakes, tolerance=0, given=given
    )


@clear_gradients.case("by default, every gradient becomes None")
def drops_gradients(answer: Answer, draw: Draw) -> None:
    model, given = _with_gradients(draw), "The check called `clear_gradients(model.parameters())`."
    _clear_all(answer, model, given)
    _expect_none(model, weights(model), given)


@clear_gradients.case("with `set_to_none=False`, each gradient tensor stays and holds zeros")
def fills_gradients(answer: Answer, draw: Draw) -> None:
    model, given = _with_gradients(draw), "The check passed `set_to_none=False`."
    # A view keeps the old memory, also if the answer assigns to `.grad.data`.
    before = [p.grad.detach() for p in model.parameters() if p.grad is not None]
    _clear_all(answer, model, given, set_to_none=False)
    for (name, parameter), old in zip(model.named_parameters(), before, strict=True):
        _expect_zeros(parameter, name, given)
        kept = parameter.grad is not None and shares_memory(parameter.grad, old)
        expect(kept, f"`{name}.grad` no longer uses the memory that it used before the call.", GRADIENT_REPLACED)


@clear_gradients.case("a parameter that has no gradient keeps None, in both modes")
def leaves_none(answer: Answer, draw: Draw) -> None:
    for set_to_none, name in ((True, "0.weight"), (False, "0.bias")):
        model, given = _with_gradients(draw), f"`{name}` had no gradient, and `set_to_none` was {set_to_none}."
        model.get_parameter(name).grad = None
        _clear_all(answer, model, given, set_to_none=set_to_none)
        _expect_none(model, [name], given)


@clear_gradients.case("NaN and infinity are cleared too")
def clears_nan(answer: Answer, draw: Draw) -> None:
    model = nn.ParameterDict({"weight": draw.normal(2), "bias": draw.normal(2)})
    for name, values in (("weight", [torch.nan, 1.0]), ("bias", [torch.inf, -torch.inf])):
        model[name].grad = torch.tensor(values, device=draw.device)
    _by_hand(answer, model, list(model.parameters()), set_to_none=False)
    given = "The gradients were `[nan, 1]` and `[inf, -inf]`, and `set_to_none` was False."
    for name, parameter in model.items():
        if parameter.grad is not None:
            expect(parameter.grad.isfinite().all(), f"{given} One is now `{parameter.grad.tolist()}`.", NAN_SURVIVES)
        _expect_zeros(parameter, name, given)


@clear_gradients.case("it clears any parameter: also a single number, and one that is no longer trained")
def clears_any_parameter(answer: Answer, draw: Draw) -> None:
    for set_to_none in (True, False):
        kernel = draw.normal(*draw.sizes(4), dtype=torch.float64).contiguous()
        model = nn.ParameterDict({"number": draw.normal(), "frozen": draw.normal(2), "kernel": kernel})
        model["number"].grad = -torch.ones_like(model["number"])
        model["frozen"].grad = torch.ones_like(model["frozen"])
        model["frozen"].requires_grad = False
        model["kernel"].grad = torch.zeros_like(kernel)
        _by_hand(answer, model, tuple(model.parameters()), set_to_none=set_to_none)
        expect(not _has_values(model["number"]), "A parameter of shape `()` still has its gradient, which is -1.")
        frozen = "A parameter with `requires_grad=False` still has its gradient."
        expect(not _has_values(model["frozen"]), frozen, FROZEN_SKIPPED)
        given = f"`frozen` had `requires_grad=False`, `kernel.grad` was zeros, and `set_to_none` was {set_to_none}."
        for name, parameter in model.items():
            if set_to_none:
                _expect_none(model, [name], given)
            else:
                _expect_zeros(parameter, name, given)


OLD_GRADIENT_KEPT = Mistake(
    "old-gradient-kept",
    "The frozen layer still has its last gradient.",
    "The optimizer does not look at `requires_grad`. It updates every parameter whose `.grad` is not None.",
)
STILL_REQUIRES_GRAD = shared.STILL_REQUIRES_GRAD.because(
    "The next `backward()` will give it a new one. `requires_grad` is a flag on each parameter, not on a module. "
    "`parameters()` gives them all, whatever their names are and however deep they lie."
)
WEIGHT_AND_BIAS_ASSUMED = Mistake(
    "weight-and-bias-assumed",
    "Your code asked for a parameter that this module does not have.",
    "Not every module has a `weight`, and a `bias` can be None. `parameters()` gives just the ones that are there.",
)

freeze_mid_run = new_exercise(
    "freeze_mid_run",
    errors={
        GRADIENT_IS_NONE: GRAPH_ERRORS[GRADIENT_IS_NONE],
        GRADIENT_IS_A_NUMBER.because("`.grad` takes a tensor or None."): clear_gradients.errors[GRADIENT_IS_A_NUMBER],
        WEIGHT_AND_BIAS_ASSUMED: "object has no attribute '(weight|bias)'|'NoneType' object has no attribute "
        "'(requires_grad_?|grad)'",
        TENSOR_AS_CONDITION: "Boolean value of",
    },
    hints=[
        "Two things can move the layer: a gradient that arrives later, and the gradient that it has now.",
        "`requires_grad` stops the first. For the second, think about which value of `.grad` makes an "
        "optimizer skip a parameter.",
    ],
)


def _linear(draw: Draw, bias: bool = True) -> nn.Module:
    return nn.Linear(draw.size(), draw.size(), bias=bias)


def _backward(layer: nn.Module) -> None:
    """Gives a gradient to each parameter, whatever the layer's build."""
    torch.stack([(parameter - 5).square().mean() for parameter in layer.parameters()]).sum().backward()


def _expect_frozen(
    answer: Answer, draw: Draw, layer: nn.Module, *, cleared: bool | None = None, flags_off: Collection[str] = ()
) -> None:
    """Trains for a step, freezes `layer`, and lets the optimizer go on.

    `cleared` is the `set_to_none` of a clearing just before the call.
    """
    held = list(draw.module(layer).parameters())
    optimizer = SGD(held, lr=draw.number(0.1, 0.2), momentum=0.9, weight_decay=0.1)
    _backward(layer)
    optimizer.step()
    given = "The check called your function, and went on training with momentum and weight decay."
    if cleared is not None:
        optimizer.zero_grad(set_to_none=cleared)
    for name in flags_off:
        layer.get_parameter(name).requires_grad = False
    if flags_off:
        given = f"`requires_grad` was already False for `{'` and `'.join(flags_off)}`, with a gradient left. {given}"

    frozen = weights(layer)
    with expect_unchanged(WEIGHTS_CHANGED, layer=layer):
        result = answer(layer)
    for name, parameter in layer.named_parameters():
        expect(not parameter.requires_grad, f"`{name}.requires_grad` is still True.", STILL_REQUIRES_GRAD)
    left = [parameter for parameter in held if parameter.grad is not None]
    mistake = OLD_GRADIENT_KEPT if any(map(_has_values, left)) else ZEROS_NOT_NONE
    if set(held) != set(layer.parameters()):
        mistake = PARAMETER_REPLACED.because(
            "The optimizer still holds the old one, with its gradient, and the two share their memory. Change the "
            "parameter that is already there."
        )

    for _ in range(2):
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    now = weights(layer)
    moved = {mistake: now} if left else {}
    expect_close(now, frozen, "the frozen layer", mistakes=moved, tolerance=0, given=given, start=frozen)
    expect_nothing(result)


@freeze_mid_run.case("a layer that has no gradients at that moment stops moving")
def freezes_after_clearing(answer: Answer, draw: Draw) -> None:
    _expect_frozen(answer, draw, _linear(draw), cleared=True)


@freeze_mid_run.case("a layer that is frozen between `backward()` and `step()` stops at once")
def freezes_before_step(answer: Answer, draw: Draw) -> None:
    _expect_frozen(answer, draw, _linear(draw))


@freeze_mid_run.case("it freezes every parameter of a block with nested modules")
def freezes_a_block(answer: Answer, draw: Draw) -> None:
    first, inner = _linear(draw, bias=False), nn.Sequential(nn.Sequential(nn.LayerNorm(draw.size(), bias=False)))
    block = nn.Sequential(first, nn.Tanh(), inner)
    # Parameters with other names, in modules that also have children.
    block.gain = nn.Parameter(draw.normal())
    inner.shift = nn.Parameter(draw.normal(draw.size()))
    _expect_frozen(answer, draw, block)


@freeze_mid_run.case("a parameter whose `requires_grad` is already False stops too")
def freezes_a_half_frozen_layer(answer: Answer, draw: Draw) -> None:
    for flags_off in (["weight"], ["weight", "bias"]):
        _expect_frozen(answer, draw, _linear(draw), flags_off=flags_off)


@freeze_mid_run.case("a layer whose gradients were cleared with `set_to_none=False` stops too")
def freezes_after_zeros(answer: Answer, draw: Draw) -> None:
    _expect_frozen(answer, draw, _linear(draw), cleared=False)

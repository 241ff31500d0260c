"""Hooks on every layer that find where NaN or infinity begins."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_no_hooks_left, fail
from autograder.lessons import mistakes as shared
from autograder.lessons.hooks.exercise import HookExercise
from autograder.lessons.hooks.mistakes import LEGACY_ERROR, LEGACY_HOOK, SHARED_NAME
from autograder.lessons.hooks.models import Tripwire, batch
from autograder.lessons.hooks.traces import (
    NO_TRACE,
    NO_TRACE_AFTER_ERROR,
    expect_no_trace,
    expect_no_trace_after_error,
    expect_same_gradients,
    used_legacy_hook,
)

Function = Callable[[Tensor], Tensor]
Place = tuple[str, str] | None

LAST_NOT_FIRST = Mistake(
    "last-not-first",
    "You named the last layer that the bad value reached.",
    "A NaN spreads, so every later hook sees one too. Keep the first report, and let no other replace it.",
)
DEFINITION_ORDER = Mistake(
    "definition-order",
    "You named the first bad layer in the order of `named_modules()`.",
    "That is the order in which the layers were defined. The order in which they run is the order in which "
    "their hooks are called.",
)
NAN_MISSED = shared.NAN_MISSED.because(
    "One bad entry is enough, and every layer needs a hook. `named_modules()` reaches nested layers too. To test "
    "for children, make a list of `children()`: the generator itself always counts as true."
)
INFINITY_MISSED = shared.INFINITY_MISSED.because(
    "`isnan` is false for infinity, so use `isfinite`. One bad entry is enough. Look at every layer: a later one "
    "can hide the value."
)
BACKWARD_MISSED = Mistake(
    "backward-missed",
    "A gradient that is not finite was missed.",
    "A finite forward pass can still have a bad backward pass. Run one, and look at each layer's `grad_input`.",
)
BLAMED_THE_RECEIVER = Mistake(
    "blamed-the-receiver",
    "You named the layer that received the bad gradient, not the one that made it.",
    "A layer receives `grad_output` and computes `grad_input`.",
)
NO_INPUT_GRADIENT = Mistake(
    "no-input-gradient",
    "The gradient for the first layer's input was not looked at.",
    "Autograd computes it only if the input requires a gradient. Run the model on a detached `x` that does.",
)

first_nonfinite_layer = HookExercise(
    "first_nonfinite_layer",
    errors=LEGACY_ERROR,
    hints=[
        "Give every module that has no children a forward hook and a full backward hook. Both need the module's name.",
        "Let each hook append to one list when it sees a value that is not finite. The first item is the answer.",
        "Run the model on `x.detach().requires_grad_()`. Ask `torch.autograd.grad` for the gradient of that tensor: "
        "the pass then goes through every layer, and no `.grad` changes.",
    ],
)


def _nan_output(x: Tensor) -> Tensor:
    return (-1 - x.abs()).sqrt()


def _infinite_output(x: Tensor) -> Tensor:
    return x + torch.inf  # Its gradient is finite, so the backward pass gives nothing away.


def _huge_output(x: Tensor) -> Tensor:
    return x + 3e38  # Each entry is finite, but their sum is not.


def _nan_gradient(x: Tensor) -> Tensor:
    return torch.where(x > 1000, (x - 1000).sqrt(), x)


def _infinite_gradient(x: Tensor) -> Tensor:
    return x + (x - x.detach()).sqrt()


class _FirstColumn(nn.Module):
    """Applies a function to one column, so that most values stay finite."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.function(x[:, :1]), x[:, 1:]], dim=1)


class _Chain(nn.Module):
    """Its layers have drawn names, and they are defined in another order than they run in.

    The order of definition and that of the alphabet are chosen so that neither leads to the right layer.
    """

    def __init__(self, draw: Draw, faults: Mapping[int, Function], defined: Sequence[int] = (1, 3, 0, 4, 2, 5)) -> None:
        super().__init__()
        words = sorted(draw.shuffled(["ash", "birch", "cedar", "elm", "fir", "oak", "pine", "yew"])[:6])
        keys = [words[rank] for rank in (2, 1, 0, 5, 3, 4)]
        layers = [nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh().eval(), nn.Linear(3, 3), Tripwire()]
        for place, function in faults.items():
            layers[place] = _FirstColumn(function)
        self.block = nn.ModuleDict({keys[place]: layers[place] for place in defined})
        self.names = [f"block.{key}" for key in keys]
        self.to(draw.device)

    def forward(self, x: Tensor) -> Tensor:
        for name in self.names:
            x = self.get_submodule(name)(x)
        return x


def _expect_place(
    answer: Answer, draw: Draw, model: _Chain, expected: Place, mistakes: Mapping[Place, Mistake], given: str
) -> None:
    result = answer(model, batch(draw))
    plain = result is None or (isinstance(result, tuple) and all(isinstance(item, str) for item in result))
    expect(plain, f"The result is of type {type(result).__name__}; it should be None or a tuple of two strings.")
    if result != expected:
        mistake = (
            LEGACY_HOOK if expected and expected[0] == "backward" and used_legacy_hook(model) else mistakes.get(result)
        )
        order = ", ".join(model.names)
        fail(f"The layers run in the order {order}. {given} The result is {result}; it should be {expected}.", mistake)


@first_nonfinite_layer.case("it names the layer whose output is the first to hold NaN")
def nan_forward(answer: Answer, draw: Draw) -> None:
    model = _Chain(draw, {1: _nan_output}, defined=(4, 2, 5, 1, 3, 0))
    names = model.names
    mistakes: dict[Place, Mistake] = {
        None: NAN_MISSED,
        ("forward", names[5]): LAST_NOT_FIRST,
        ("forward", names[4]): DEFINITION_ORDER,
        ("forward", names[0]): SHARED_NAME,
    }
    _expect_place(answer, draw, model, ("forward", names[1]), mistakes, "The second makes NaN.")


@first_nonfinite_layer.case("infinity counts, even if a later layer hides it")
def infinite_forward(answer: Answer, draw: Draw) -> None:
    model = _Chain(draw, {2: _infinite_output})
    given = "The third makes infinity, and the Tanh after it turns that into 1."
    _expect_place(answer, draw, model, ("forward", model.names[2]), {None: INFINITY_MISSED}, given)


@first_nonfinite_layer.case("after a finite forward pass, it names the layer that makes the first bad gradient")
def bad_backward(answer: Answer, draw: Draw) -> None:
    model = _Chain(draw, {4: _nan_gradient})
    places = [("backward", name) for name in model.names]
    mistakes: dict[Place, Mistake] = {
        None: BACKWARD_MISSED,
        places[0]: LAST_NOT_FIRST,
        places[1]: DEFINITION_ORDER,
        places[3]: BLAMED_THE_RECEIVER,
        places[5]: SHARED_NAME,
    }
    _expect_place(answer, draw, model, places[4], mistakes, "The fifth sends NaN back.")

    # The answer found NaN at this place. So if it is late now, it saw only the NaN that infinity turns into.
    model = _Chain(draw, {4: _infinite_gradient})
    places = [("backward", name) for name in model.names]
    late: list[Place] = [None, *places[:4]]
    _expect_place(
        answer, draw, model, places[4], dict.fromkeys(late, INFINITY_MISSED), "The fifth sends infinity back."
    )


@first_nonfinite_layer.case("the first layer's gradient counts too, and a healthy model gives None")
def first_layer_or_none(answer: Answer, draw: Draw) -> None:
    model = _Chain(draw, {0: _nan_gradient})
    given = "The first sends NaN back, and `x` does not require a gradient."
    _expect_place(answer, draw, model, ("backward", model.names[0]), {None: NO_INPUT_GRADIENT}, given)
    _expect_place(answer, draw, _Chain(draw, {}), None, {}, "Every value is finite.")
    given = "The third makes values of 3e38. They are finite, although their sum is not."
    _expect_place(answer, draw, _Chain(draw, {2: _huge_output}), None, {}, given)


@first_nonfinite_layer.case("every `.grad` stays as it was")
def same_gradients(answer: Answer, draw: Draw) -> None:
    for faults in ({}, {3: _nan_gradient}):
        model = _Chain(draw, faults)
        with expect_same_gradients(model):
            answer(model, batch(draw))


@first_nonfinite_layer.case(NO_TRACE)
def no_trace(answer: Answer, draw: Draw) -> None:
    model, x = _Chain(draw, {}), batch(draw)
    with expect_no_trace(model, x, backward=True):
        answer(model, x)
    # An answer may return from another line when it has found something.
    for function in (_nan_output, _nan_gradient):
        model = _Chain(draw, {1: function})
        with expect_no_hooks_left(model):
            answer(model, x)


@first_nonfinite_layer.case(NO_TRACE_AFTER_ERROR)
def no_trace_after_error(answer: Answer, draw: Draw) -> None:
    model, x = _Chain(draw, {}), batch(draw)
    for stage in ("forward", "backward"):
        expect_no_trace_after_error(model, x, lambda: answer(model, x), stage)

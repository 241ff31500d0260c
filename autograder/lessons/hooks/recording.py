"""A full backward hook that records the gradients at a layer."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close
from autograder.checking.compare import describe
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import GRADIENT_IS_NONE
from autograder.lessons.awkward import SteadyDropout
from autograder.lessons.hooks.exercise import hook_exercise
from autograder.lessons.hooks.mistakes import AXIS_SQUEEZED, LEGACY_ERROR, LEGACY_HOOK
from autograder.lessons.hooks.models import Tripwire, gradients, moved, stored_gradients
from autograder.lessons.hooks.traces import (
    NO_TRACE,
    NO_TRACE_AFTER_ERROR,
    expect_container,
    expect_no_trace,
    expect_no_trace_after_error,
    expect_one_call,
    used_legacy_hook,
)

Pairs = list[tuple[Tensor, Tensor]]

NOTHING_RECORDED = Mistake(
    "nothing-recorded",
    "No gradient was recorded.",
    "A module's backward hook is built into the graph during the forward pass, so register it before that pass. "
    "It then runs in `backward()`.",
)
SWAPPED = Mistake(
    "gradients-swapped",
    "`grad_input` and `grad_output` have changed places.",
    "The names come from the forward pass. `grad_output` is the gradient for the layer's output, although it "
    "arrives first.",
)
STILL_TUPLES = Mistake(
    "gradients-in-tuples",
    "Each gradient is still inside a tuple.",
    "The hook gets one tuple for all the inputs and one for all the outputs, even if there is only one of each.",
)
ONE_RECORD = Mistake(
    "one-record-for-many-calls",
    "The layer ran several times, but you kept only one record.",
    "A hook runs once for each call of its module. Append to a list, so that no record replaces another.",
)
FORWARD_ORDER = Mistake(
    "forward-order",
    "The records are in the order of the forward pass.",
    "The backward pass reaches the last call first. Keep the order in which the hook runs.",
)
OTHER_PATHS = Mistake(
    "other-paths-included",
    "Your `grad_input` includes gradient that did not come through the layer.",
    "A hook on the input tensor gets the total from every use of that tensor. A full backward hook gets only "
    "the layer's part.",
)
GRADIENTS_REPLACED = Mistake(
    "gradients-replaced",
    "Recording changed the gradients of earlier layers.",
    "What a backward hook returns replaces `grad_input`. A hook that only watches must return nothing, and "
    "must change nothing in place.",
)
NO_STORED_GRADIENT = Mistake(
    "parameters-get-no-gradient",
    "A parameter has no gradient after your call.",
    "Here the parameters keep what `backward()` gives them. `torch.autograd.grad` stores nothing, `zero_grad()` "
    "clears it again, and a copy of the model has its own parameters.",
)
TOO_MANY_RECORDS = Mistake(
    "too-many-records",
    "You have more records than the layer had calls.",
    "Register one hook, on `layer` alone. Run one backward pass, and start each time with a new list.",
)
INPUT_CUT = Mistake(
    "input-needs-no-gradient",
    "There is no `grad_input` when the layer takes `x` itself.",
    "Autograd computes it only if the input requires a gradient. Pass `x` as it is, not detached.",
)

record_gradients = hook_exercise(
    "record_gradients",
    errors={
        **LEGACY_ERROR,
        GRADIENT_IS_NONE.because(
            "`grad_input` holds None if the input needs no gradient, so do not detach `x`. And a computed tensor has "
            "no `.grad` unless you call `retain_grad()` on it."
        ): "'NoneType' object has no attribute '(detach|clone|data|cpu)'",
    },
    hints=[
        "Register a full backward hook on `layer`, before the forward pass.",
        "The hook gets two tuples. Here each holds one tensor. Append the two tensors to a list, as a pair.",
        "Both passes can fail, so put both inside the `try`.",
    ],
)


class _Loop(nn.Module):
    """Runs `layer` several times. The layer has two operations, which the old backward hook gets wrong."""

    def __init__(self, draw: Draw, calls: int = 1) -> None:
        super().__init__()
        self.calls, self.wiring = calls, "chain"
        inputs, width, outputs = draw.sizes(3)
        self.first = nn.Linear(inputs, width)
        self.layer = nn.Sequential(nn.Linear(width, width), nn.Tanh())
        self.dropout = SteadyDropout(0.25) if draw.awkward else nn.Identity()
        self.last = nn.Linear(width, outputs).eval()
        self.last.bias.requires_grad_(not draw.awkward)
        self.tripwire = Tripwire()
        # Large enough that no gradient comes near the tolerance, even after three calls.
        nn.init.orthogonal_(self.layer.get_parameter("0.weight"))
        nn.init.orthogonal_(self.last.weight, gain=4)
        self.to(draw.device)

    def through(self, x: Tensor, call: Callable[[nn.Module, Tensor], Tensor]) -> Tensor:
        h = call(self.first, x)
        for _ in range(self.calls):
            if self.wiring == "fork":
                h = call(self.layer, h) + 3 * call(self.layer, h)
            else:
                h = call(self.layer, h) + h if self.wiring == "skip" else call(self.layer, h)
        return self.tripwire(self.last(self.dropout(h)))

    def forward(self, x: Tensor) -> Tensor:
        return self.through(x, lambda module, h: module(h))


def _problem(draw: Draw, calls: int = 1) -> tuple[_Loop, Tensor]:
    model = _Loop(draw, calls)
    return model, draw.normal(draw.batch(), model.first.in_features).requires_grad_()


def _oracle(model: _Loop, layer: nn.Module, x: Tensor) -> Pairs:
    """With no hook: each call of the layer gets its own copy of its input."""
    ends: list[Tensor] = []

    def call(module: nn.Module, h: Tensor) -> Tensor:
        output = module(h := h.clone())
        ends[:0] = [h, output] if module is layer else []
        return output

    total = model.through(x, call).sum()
    found = torch.autograd.grad(total, ends) if ends else ()
    return list(zip(found[::2], found[1::2], strict=True))


def _named(pairs: Iterable[Sequence[object]]) -> list[dict[str, object]]:
    """So that a message can say which of the two gradients is wrong."""
    return [{"grad_input": first, "grad_output": second} for first, second in pairs]


def _expect_records(answer: Answer, model: _Loop, layer: nn.Module, x: Tensor, given: str) -> None:
    model.zero_grad()
    x = x.detach().requires_grad_()
    pairs = _oracle(model, layer, x)
    result = expect_container(answer(model, layer, x), list)
    expect(result or not pairs, "The list is empty.", NOTHING_RECORDED)
    for item in result:
        expect(isinstance(item, tuple | list), f"An item of the result is {describe(item)}; it should be a pair.")
        expect(len(item) == 2, f"An item of the result has length {len(item)}; it should be a pair.")
    mistakes = {
        SWAPPED: _named(pair[::-1] for pair in pairs),
        STILL_TUPLES: _named(((first,), (second,)) for first, second in pairs),
        FORWARD_ORDER: _named(pairs[::-1]),
        AXIS_SQUEEZED: _named((first.squeeze(), second.squeeze()) for first, second in pairs),
        INPUT_CUT: _named((None, second) for _, second in pairs if layer is model.first),
    }
    if model.wiring == "skip":
        mistakes[OTHER_PATHS] = _named((first + second, second) for first, second in pairs)
    one = len(result) == 1 < len(pairs) and getattr(result[0][1], "shape", None) == pairs[0][1].shape
    miscount = TOO_MANY_RECORDS if len(result) > len(pairs) else ONE_RECORD if one else None
    with otherwise(LEGACY_HOOK if used_legacy_hook(model) else miscount):
        expect_close(_named(moved(result, x.device)), _named(pairs), mistakes=mistakes, given=given)


@record_gradients.case("it returns the gradients for the layer's input and output")
def one_pair(answer: Answer, draw: Draw) -> None:
    model, x = _problem(draw)
    _expect_records(answer, model, model.layer, x, "The layer is a Linear and a Tanh, and it runs once.")


@record_gradients.case("one pass runs, and it leaves the usual gradients in the parameters")
def gradients_flow(answer: Answer, draw: Draw) -> None:
    model, x = _problem(draw)
    expected = gradients(model, model(x).sum())
    with expect_one_call(model, model.layer):
        expect_container(answer(model, model.layer, x), list)
    found = stored_gradients(model)
    # The later layers come first. If they are right, only something at the layer can spoil the earlier ones.
    for name in sorted(expected, key=lambda name: name.startswith("first.")):
        spoilt = GRADIENTS_REPLACED if name.startswith("first.") else None
        with otherwise(NO_STORED_GRADIENT if found[name] is None else spoilt):
            expect_close(found[name], expected[name], f"the gradient of `{name}`")


@record_gradients.case("there is one record for each call of the layer, the last call first")
def reused_layer(answer: Answer, draw: Draw) -> None:
    model, x = _problem(draw, calls=3)
    _expect_records(answer, model, model.layer, x, "The layer runs three times.")
    model.calls = 0
    _expect_records(answer, model, model.layer, x, "The model does not call the layer.")
    _expect_records(answer, model, model.first, x[None], f"The layer takes `x`, which has shape {(1, *x.shape)}.")
    x = x.detach().to(draw.device_for(torch.float64), torch.float64)
    _expect_records(answer, model.to(x), model.first, x, "The model is in float64.")


@record_gradients.case("`grad_input` holds only what comes through this call of the layer")
def skip_connection(answer: Answer, draw: Draw) -> None:
    model, x = _problem(draw)
    model.wiring = "skip"
    _expect_records(answer, model, model.layer, x, "The model computes `layer(h) + h`.")
    model.wiring = "fork"
    _expect_records(answer, model, model.layer, x, "The model computes `layer(h) + 3 * layer(h)`.")


@record_gradients.case(NO_TRACE)
def no_trace(answer: Answer, draw: Draw) -> None:
    model, x = _problem(draw)
    with expect_no_trace(model, x, backward=True, stores=True):
        expect_container(answer(model, model.first, x), list)


@record_gradients.case(NO_TRACE_AFTER_ERROR)
def no_trace_after_error(answer: Answer, draw: Draw) -> None:
    model, x = _problem(draw)
    expect_no_trace_after_error(model, x, lambda: answer(model, model.first, x), "forward", "backward", stores=True)

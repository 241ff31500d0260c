"""A full backward hook that records the gradients at a layer."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, OneOf, expect, expect_close, expect_type
from autograder.checking.compare import describe
from autograder.lessons.hooks.exercise import HookExercise
from autograder.lessons.hooks.mistakes import LEGACY_ERROR, LEGACY_HOOK
from autograder.lessons.hooks.models import Tripwire, batch, gradients, moved, stored_gradients
from autograder.lessons.hooks.traces import (
    NO_TRACE,
    NO_TRACE_AFTER_ERROR,
    expect_no_trace,
    expect_no_trace_after_error,
    expect_one_call,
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

record_gradients = HookExercise(
    "record_gradients",
    errors=LEGACY_ERROR,
    hints=[
        "Register a full backward hook on `layer`, before the forward pass.",
        "The hook gets two tuples. Here each holds one tensor. Append the two tensors to a list, as a pair.",
        "Both passes can fail, so put both inside the `try`.",
    ],
)


class _Loop(nn.Module):
    """Runs `layer` several times. The layer has two operations, which the old backward hook gets wrong."""

    def __init__(self, calls: int = 1, skip: bool = False) -> None:
        super().__init__()
        self.calls, self.skip = calls, skip
        self.first = nn.Linear(3, 4)
        self.layer = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.last = nn.Linear(4, 2).eval()
        self.tripwire = Tripwire()
        # Large enough that no gradient comes near the tolerance, even after three calls.
        nn.init.orthogonal_(self.layer.get_parameter("0.weight"))
        nn.init.orthogonal_(self.last.weight, gain=4)

    def forward(self, x: Tensor) -> Tensor:
        h = self.first(x)
        for _ in range(self.calls):
            h = self.layer(h) + h if self.skip else self.layer(h)
        return self.tripwire(self.last(h))


@torch.no_grad()
def _oracle(model: _Loop, x: Tensor, slip: str = "") -> Pairs:
    """The chain rule by hand."""
    h, outputs = model.first(x), []
    for _ in range(model.calls):
        outputs.append(model.layer(h))
        h = outputs[-1] + h if model.skip else outputs[-1]
    arriving, pairs = x.new_ones(len(x), 2) @ model.last.weight, []
    for output in reversed(outputs):
        at_tanh = arriving * (1 - output**2)
        through = at_tanh @ model.layer.get_parameter("0.weight")
        total = through + arriving if model.skip else through
        pairs.append(({"": through, "last operation": at_tanh, "total": total}[slip], arriving))
        arriving = total
    return pairs


def _named(pairs: Iterable[Sequence[object]]) -> list[dict[str, object]]:
    """So that a message can say which of the two gradients is wrong."""
    return [{"grad_input": first, "grad_output": second} for first, second in pairs]


def _expect_records(answer: Answer, draw: Draw, model: _Loop, given: str) -> None:
    model, x = draw.module(model), batch(draw).requires_grad_()
    pairs = _oracle(model, x)
    result = expect_type(answer(model, model.layer, x), list)
    expect(result, "The list is empty.", NOTHING_RECORDED)
    for item in result:
        expect(isinstance(item, tuple | list), f"An item of the result is {describe(item)}; it should be a pair.")
        expect(len(item) == 2, f"An item of the result has length {len(item)}; it should be a pair.")
    expect_close(
        _named(moved(result, x.device)),
        _named(pairs),
        mistakes={
            LEGACY_HOOK: lambda: _named(_oracle(model, x, "last operation")),
            OTHER_PATHS: lambda: _named(_oracle(model, x, "total")),
            SWAPPED: _named(pair[::-1] for pair in pairs),
            STILL_TUPLES: _named(((first,), (second,)) for first, second in pairs),
            ONE_RECORD: OneOf(_named(pairs[:1]), _named(pairs[-1:])),
            FORWARD_ORDER: _named(pairs[::-1]),
        },
        given=given,
    )


@record_gradients.case("it returns the gradients for the layer's input and output")
def one_pair(answer: Answer, draw: Draw) -> None:
    _expect_records(answer, draw, _Loop(), "The layer is a Linear and a Tanh, and it runs once.")


@record_gradients.case("one pass runs, and it leaves the usual gradients in the parameters")
def gradients_flow(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(_Loop()), batch(draw).requires_grad_()
    expected = gradients(model, model(x).sum())
    with expect_one_call(model, model.layer):
        expect_type(answer(model, model.layer, x), list)
    found = stored_gradients(model)
    earlier = [name for name in expected if name.startswith("first.")]
    for name in sorted(expected, key=earlier.__contains__):
        # The later layers come first. If they are right, only something at the layer can spoil the earlier ones.
        gradient = found[name]
        spoilt = {GRADIENTS_REPLACED: gradient} if name in earlier and gradient is not None else {}
        expect_close(gradient, expected[name], f"the gradient of `{name}`", mistakes=spoilt)


@record_gradients.case("a layer that runs three times gives three records, the last call first")
def reused_layer(answer: Answer, draw: Draw) -> None:
    _expect_records(answer, draw, _Loop(calls=3), "The layer runs three times.")


@record_gradients.case("`grad_input` holds only what comes through the layer")
def skip_connection(answer: Answer, draw: Draw) -> None:
    _expect_records(answer, draw, _Loop(skip=True), "The model computes `layer(h) + h`.")


@record_gradients.case(NO_TRACE)
def no_trace(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(_Loop()), batch(draw).requires_grad_()
    with expect_no_trace(model, x, backward=True):
        expect_type(answer(model, model.first, x), list)


@record_gradients.case(NO_TRACE_AFTER_ERROR)
def no_trace_after_error(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(_Loop()), batch(draw).requires_grad_()
    for stage in ("forward", "backward"):
        expect_no_trace_after_error(model, x, lambda: answer(model, model.first, x), stage)

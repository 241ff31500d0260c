"""A context manager that replaces a layer's output."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, expect_no_hooks_left
from autograder.checking import mistakes as general
from autograder.checking.compare import describe
from autograder.checking.expectations import otherwise
from autograder.lessons import mistakes as shared
from autograder.lessons.hooks.exercise import error_named, hook_exercise
from autograder.lessons.hooks.mistakes import EDIT_LOST, RAN_ONCE_ONLY
from autograder.lessons.hooks.models import Net, PlannedRuntimeError, batch, gradients, stored_gradients
from autograder.lessons.hooks.traces import (
    ERROR_SWALLOWED,
    NO_TRACE,
    NO_TRACE_AFTER_ERROR,
    expect_no_trace,
    expect_no_trace_after_error,
)

Edit = Callable[[Tensor], Tensor]

GRAPH_CUT = general.GRAPH_CUT.because(
    "What the hook returns takes the place of the output, in the graph too. Autograd loses the path at "
    "`.detach()` and `.data`, and inside `torch.no_grad()`."
)
EDIT_HIDDEN = Mistake(
    "edit-hidden-from-autograd",
    "The values are patched, but autograd does not know about the edit.",
    "A write through `.data`, or under `torch.no_grad()`, is not recorded in the graph. Return the edited tensor "
    "from the hook instead.",
)
CHANGED_IN_PLACE = shared.OUTPUT_CHANGED_IN_PLACE.because(
    "Some layers, such as Tanh, keep their output to compute their gradient. Return a new tensor from the "
    "hook, and do not write into the old one."
)
NO_YIELD = Mistake(
    "no-yield",
    "Your function never reaches a `yield`.",
    "With `@contextmanager`, the body of the `with` block runs where the function yields.",
)
GRADIENT_ALTERED = shared.VALUES_RIGHT_GRADIENT_WRONG.because(
    "Return `edit(output)` as it is. If a part of it is detached, autograd works out the gradient of another function."
)
NOT_A_MANAGER = Mistake(
    "not-a-context-manager",
    "`with` cannot use what your function returns.",
    "A function with a `yield` becomes a context manager only if `@contextmanager` stands above it.",
)
SOME_CALLS_MISSED = Mistake(
    "edit-depends-on-mode",
    "Your edit works while the model trains, but not while it is evaluated.",
    "Every call gives the edited output: in evaluation mode too, and when the output needs no gradient.",
)
FORCED_INTO_OUTPUT = Mistake(
    "edit-forced-into-output",
    "Your patch works only if the edit keeps the output's shape and dtype.",
    "Return what `edit` gives, as it is. Do not convert it, add it to the output or write it into the output.",
)
NESTING_BROKEN = Mistake(
    "nested-patches",
    "One patch works, but two nested patches on the same layer do not.",
    "The inner edit gets the result of the outer one, and the outer one stays when the inner block ends. Hooks run "
    "in the order in which they were registered, so give each block its own hook and its own handle.",
)
ONE_INPUT_ONLY = Mistake(
    "layer-inputs-assumed",
    "Your patch does not pass on all of the layer's inputs.",
    "A layer may have several inputs, and may get them by keyword. A forward hook leaves them alone, and gets the "
    "output that is already computed.",
)

patched = hook_exercise(
    "patched",
    errors={
        CHANGED_IN_PLACE: "modified by an inplace operation",
        NO_YIELD: "generator didn't yield|'(NoneType|RemovableHandle)' object is not an iterator",
    },
    hints=[
        "Register a forward hook before the `yield`, and remove it after.",
        "The hook's return value replaces the output. Do not detach or copy anything.",
        "An error in the `with` block is raised at the `yield`, so the `yield` belongs in a `try`.",
    ],
)


class _Difference(nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first - second


def _block(answer: Answer, layer: nn.Module, edit: Edit) -> AbstractContextManager:
    manager = answer(layer, edit)
    with otherwise(NOT_A_MANAGER if isinstance(manager, Iterator) else None):
        usable = isinstance(manager, AbstractContextManager)
        expect(usable, f"The result is {describe(manager)}, which `with` cannot use.")
    return manager


def _oracle(model: Net, edit: Edit, x: Tensor) -> Tensor:
    return model.rest(edit(model.body(x)))


@patched.case("inside the block, every call of the layer gives the edited output")
def replaces_the_output(answer: Answer, draw: Draw) -> None:
    model, scale = Net(draw), draw.number(2, 3)
    inputs = [batch(draw, model.inputs), batch(draw, model.inputs)]

    def edit(output: Tensor) -> Tensor:
        return scale * output + 1

    plain, edited = [model(x) for x in inputs], [_oracle(model, edit, x) for x in inputs]
    outputs = []
    with _block(answer, model.body, edit):
        outputs += [model(x) for x in inputs]
    expect(outputs, "The `with` block did not run to its end.")
    expect_close(outputs[0], edited[0], "the model's output in the block", mistakes={EDIT_LOST: plain[0]})
    with otherwise(RAN_ONCE_ONLY):
        expect_close(outputs[1], edited[1], "the output of a second call in the block")


@patched.case("gradients flow through the edit, to earlier layers and to the edit's own tensors")
def gradients_flow(answer: Answer, draw: Draw) -> None:
    model = Net(draw)
    x = batch(draw, model.inputs)
    gate = nn.Parameter(draw.uniform(model.width, low=2, high=3))
    model.register_parameter("gate", gate)

    def edit(output: Tensor) -> Tensor:
        return gate * output

    expected_output = _oracle(model, edit, x)
    expected = gradients(model, expected_output.sum())
    outputs = []
    with _block(answer, model.body, edit):
        outputs.append(model(x))
    expect(outputs, "The `with` block did not run to its end.")
    expect_close(outputs[0], expected_output, "the model's output in the block")
    expect(outputs[0].requires_grad, "The model's output in the block does not require a gradient.", GRAPH_CUT)
    outputs[0].sum().backward()

    found = stored_gradients(model)
    expect(found["body.0.weight"] is not None, "The layers before the edit get no gradient.", GRAPH_CUT)
    expect(found["gate"] is not None, "The edit is `gate * output`, and `gate` gets no gradient.", EDIT_HIDDEN)
    with otherwise(GRADIENT_ALTERED):
        expect_close(found, expected, "the gradients")


@patched.case(NO_TRACE)
def no_trace(answer: Answer, draw: Draw) -> None:
    model = Net(draw)
    x = batch(draw, model.inputs)
    with expect_no_trace(model, x), _block(answer, model.body, lambda output: -output):
        model(x)


@patched.case(NO_TRACE_AFTER_ERROR)
def no_trace_after_error(answer: Answer, draw: Draw) -> None:
    model = Net(draw)
    x = batch(draw, model.inputs)

    def call() -> None:
        with _block(answer, model.body, lambda output: -output):
            model(x)

    expect_no_trace_after_error(model, x, call, "forward")

    def broken(output: Tensor) -> Tensor:
        tried.append(output)
        raise PlannedRuntimeError("the check made the edit fail on purpose")

    tried: list[Tensor] = []
    with suppress(PlannedRuntimeError):
        with _block(answer, model.body, broken):
            model(x)
        expect(not tried, "`edit` raised an error, but your code raised none.", ERROR_SWALLOWED)


@patched.case("it works in any mode, with any edit, and inside another patch")
def any_use(answer: Answer, draw: Draw) -> None:
    layer, shape = _Difference(), draw.sizes(3)
    a, b = draw.normal(*shape).requires_grad_(), draw.normal(*shape)

    def expect_output(edit: Edit, expected: Tensor, given: str) -> None:
        output = None
        with _block(answer, layer, edit):
            output = layer(a, second=b)
        expect_close(output, expected, "the layer's output in the block", given=given)

    with error_named(ONE_INPUT_ONLY, "argument:? 'second'"):
        expect_output(torch.sin, (a - b).sin(), "The call is `layer(a, second=b)`.")
    with (
        expect_no_hooks_left(layer),
        otherwise(NESTING_BROKEN),
        error_named(NESTING_BROKEN, "."),
        _block(answer, layer, torch.cos),
    ):
        expect_output(torch.sin, (a - b).cos().sin(), "The outer edit is `cos` and the inner one is `sin`.")
        expect_close(layer(a, second=b), (a - b).cos(), "the output after the inner block has ended")
    with otherwise(FORCED_INTO_OUTPUT), error_named(FORCED_INTO_OUTPUT, "shape|size|bool"):
        expect_output(lambda output: output[:1] > 0, (a - b)[:1] > 0, "The edit is `output[:1] > 0`.")
    layer.eval()
    with otherwise(SOME_CALLS_MISSED), torch.no_grad():
        expect_output(torch.sin, (a - b).sin(), "The layer is in evaluation mode, and runs under `torch.no_grad()`.")

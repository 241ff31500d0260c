"""A context manager that replaces a layer's output."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close
from autograder.checking import mistakes as general
from autograder.checking.compare import describe
from autograder.lessons.hooks.exercise import HookExercise
from autograder.lessons.hooks.mistakes import EDIT_LOST
from autograder.lessons.hooks.models import Net, batch, gradients, stored_gradients
from autograder.lessons.hooks.traces import (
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
CHANGED_IN_PLACE = Mistake(
    "output-changed-in-place",
    "A tensor that the backward pass needs was changed in place.",
    "Some layers, such as Tanh, keep their output to compute their gradient. Return a new tensor from the hook, "
    "and do not write into the old one.",
)
NO_YIELD = Mistake(
    "no-yield",
    "Your function never reaches a `yield`.",
    "With `@contextmanager`, the body of the `with` block runs where the function yields.",
)

patched = HookExercise(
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


def _block(answer: Answer, layer: nn.Module, edit: Edit) -> AbstractContextManager:
    manager = answer(layer, edit)
    expect(
        isinstance(manager, AbstractContextManager),
        f"The result is {describe(manager)}, which `with` cannot use. Keep `@contextmanager` above your function.",
    )
    return manager


def _oracle(model: Net, edit: Edit, x: Tensor) -> Tensor:
    return model.head(2 * edit(model.body(x)))


@patched.case("inside the block, every call of the layer gives the edited output")
def replaces_the_output(answer: Answer, draw: Draw) -> None:
    model, scale = draw.module(Net()), draw.number(2, 3)
    inputs = [batch(draw), batch(draw)]

    def edit(output: Tensor) -> Tensor:
        return scale * output + 1

    plain, edited = [model(x) for x in inputs], [_oracle(model, edit, x) for x in inputs]
    outputs = []
    with _block(answer, model.body, edit):
        outputs += [model(x) for x in inputs]
    expect(outputs, "The `with` block did not run to its end.")
    expect_close(outputs[0], edited[0], "the model's output in the block", mistakes={EDIT_LOST: plain[0]})
    expect_close(outputs[1], edited[1], "the output of a second call in the block")


@patched.case("gradients flow through the edit, to earlier layers and to the edit's own tensors")
def gradients_flow(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(Net()), batch(draw)
    gate = nn.Parameter(draw.uniform(4, low=2, high=3))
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
    outputs[0].sum().backward()

    found = stored_gradients(model)
    expect(found["body.0.weight"] is not None, "The layers before the edit get no gradient.", GRAPH_CUT)
    expect(found["gate"] is not None, "The edit is `gate * output`, and `gate` gets no gradient.", EDIT_HIDDEN)
    expect_close(found, expected, "the gradients")


@patched.case(NO_TRACE)
def no_trace(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(Net()), batch(draw)
    with expect_no_trace(model, x), _block(answer, model.body, lambda output: -output):
        model(x)


@patched.case(NO_TRACE_AFTER_ERROR)
def no_trace_after_error(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(Net()), batch(draw)

    def call() -> None:
        with _block(answer, model.body, lambda output: -output):
            model(x)

    expect_no_trace_after_error(model, x, call, "forward")

"""Forward hooks that keep the outputs of named modules."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from autograder.checking import Answer, Draw, expect_close, expect_type
from autograder.lessons.hooks.exercise import HookExercise
from autograder.lessons.hooks.mistakes import OTHER_MODE, OUTPUT_OVERWRITTEN, SHARED_NAME
from autograder.lessons.hooks.models import Net, batch, moved
from autograder.lessons.hooks.traces import (
    NO_TRACE,
    NO_TRACE_AFTER_ERROR,
    expect_detached,
    expect_no_trace,
    expect_no_trace_after_error,
    expect_one_call,
)

capture_activations = HookExercise(
    "capture_activations",
    hints=[
        "`model.get_submodule(name)` finds a module. Register one forward hook for each name, and keep the handles.",
        "Each hook needs its own name. It stores a detached clone of the output in a dict, and returns nothing.",
        "Run the model in a `try` block, and remove every handle in its `finally` block.",
    ],
)
_NAMES = ["body.2.0", "head", "body"]


def _outputs(model: Net, x: Tensor) -> dict[str, Tensor]:
    """Worked out from the weights, in the order in which the modules finish."""
    w = model.state_dict()
    found = {"body.0": linear(x, w["body.0.weight"])}
    found["body.1"] = found["body.0"].relu()
    found["body.2.0"] = linear(found["body.1"], w["body.2.0.weight"], w["body.2.0.bias"])
    found["body"] = found["body.2.0"].tanh()
    found["head"] = linear(2 * found["body"], w["head.weight"], w["head.bias"])
    return found


@capture_activations.case("it returns the output of each named module, and of no other")
def named_outputs(answer: Answer, draw: Draw) -> None:
    model = draw.module(Net())
    x, names = batch(draw), draw.shuffled(_NAMES)
    outputs = _outputs(model, x)
    result = expect_type(answer(model, list(names), x.clone()), dict)
    expected = {name: outputs[name] for name in names}
    expect_close(
        moved(result, x.device),
        expected,
        mistakes={SHARED_NAME: {names[-1]: outputs["head"]}},
        given=f"The names are {names}.",
    )
    second = expect_type(answer(model, ["body.1"], -x), dict)
    expect_close(moved(second, x.device), {"body.1": _outputs(model, -x)["body.1"]}, "the result of a second call")
    expect_close(moved(result, x.device), expected, "the first result", given="Your function was called again.")


@capture_activations.case("each output is a detached copy, which an in-place ReLU cannot change")
def detached_copies(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(Net(in_place=True)), batch(draw)
    output = _outputs(model, x)["body.0"]
    result = expect_type(answer(model, ["body.0"], x), dict)
    expect_close(
        moved(result, x.device),
        {"body.0": output},
        mistakes={OUTPUT_OVERWRITTEN: {"body.0": output.relu()}},
        given="`body.0` is followed by `nn.ReLU(inplace=True)`.",
    )
    expect_detached(dict(result))


@capture_activations.case("it calls the model once, in the mode that the model is in")
def one_call(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(Net()), batch(draw)
    with expect_one_call(model, model.head):
        expect_type(answer(model, list(_NAMES), x), dict)

    normed, x = draw.module(nn.Sequential(nn.BatchNorm1d(3))), batch(draw) + 3
    normed.get_buffer("0.running_mean").fill_(-2)  # Or evaluation mode would look like keeping the input.
    with torch.no_grad():
        training, evaluating = (copy.deepcopy(normed).train(mode)(x) for mode in (True, False))
    result = moved(answer(normed, ["0"], x), x.device)
    expect_close(result, {"0": training}, mistakes={OTHER_MODE: {"0": evaluating}}, given="Layer 0 is a BatchNorm.")


@capture_activations.case(NO_TRACE)
def no_trace(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(Net()), batch(draw)
    with expect_no_trace(model, x):
        expect_type(answer(model, list(_NAMES), x), dict)


@capture_activations.case(NO_TRACE_AFTER_ERROR)
def no_trace_after_error(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(Net()), batch(draw)
    # The tripwire's own forward hook is never called, so a hook that removes itself would stay there.
    expect_no_trace_after_error(model, x, lambda: answer(model, [*_NAMES, "tripwire"], x), "forward")

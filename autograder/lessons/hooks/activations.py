"""Forward hooks that keep the outputs of named modules."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from autograder.checking import Answer, Draw, Mistake, expect, expect_close
from autograder.checking.expectations import otherwise
from autograder.lessons import mistakes as shared
from autograder.lessons.hooks.exercise import error_named, hook_exercise
from autograder.lessons.hooks.mistakes import (
    AXIS_SQUEEZED,
    OTHER_MODE,
    OUTPUT_OVERWRITTEN,
    SHARED_NAME,
)
from autograder.lessons.hooks.models import Net, batch, moved
from autograder.lessons.hooks.traces import (
    NO_TRACE,
    NO_TRACE_AFTER_ERROR,
    expect_container,
    expect_detached,
    expect_no_trace,
    expect_no_trace_after_error,
    expect_one_call,
)

NAMES_MISSING = Mistake(
    "names-missing",
    "A name that was asked for has no entry in your result.",
    "Use each name as its key, unchanged. A name may belong to a nested module, or to one that has children. "
    "`model.get_submodule(name)` finds them all.",
)
EXTRA_NAMES = Mistake(
    "names-not-asked-for",
    "Your result has an entry that was not asked for.",
    "Hook only the modules whose whole name is in `names`. If that list is empty, so is the result.",
)
NOT_A_TENSOR = Mistake(
    "entry-not-a-tensor",
    "An entry of your result is not a tensor.",
    "Each module runs once, so store its output itself: not in a list, and not as a NumPy array.",
)
INPUT_CONVERTED = Mistake(
    "input-converted",
    "Your code fails when `x` holds integers.",
    "Token numbers are a common input. Pass `x` to the model as it is.",
)
RESULT_SHARED = shared.CALLS_INTERFERE.because(
    "Both return the same dict. A global variable or a default argument lives on between calls. Make a new "
    "dict inside the function."
)
DOTS_NOT_FOLLOWED = shared.DOTTED_ATTRIBUTE.because(
    "`getattr` and `named_children()` go down only one level. `model.get_submodule(name)` follows the dots."
)

capture_activations = hook_exercise(
    "capture_activations",
    errors={DOTS_NOT_FOLLOWED: r"(has no attribute|KeyError:) 'body\.2\.0'"},
    hints=[
        "`model.get_submodule(name)` finds a module. Register one forward hook for each name, and keep the handles.",
        "Each hook needs its own name. It stores a detached clone of the output in a dict, and returns nothing.",
        "Run the model in a `try` block, and remove every handle in its `finally` block.",
    ],
)
_NAMES = ["head", "body.2.0", "body"]  # Neither in the order of definition nor in the order in which they finish.


def _outputs(model: Net, x: Tensor) -> dict[str, Tensor]:
    """Worked out from the weights, in the order in which the modules finish."""
    w = model.state_dict()
    found = {"body.0": linear(x, w["body.0.weight"])}
    found["body.1"] = found["body.0"].relu()
    found["body.2.0"] = linear(found["body.1"], w["body.2.0.weight"], w["body.2.0.bias"])
    found["body"] = found["body.2.0"].tanh()
    found["head"] = model.rest(found["body"]).detach()
    return found


def _captured(answer: Answer, model: nn.Module, names: list[str], x: Tensor) -> dict[str, Tensor]:
    return moved(expect_container(answer(model, list(names), x), dict), x.device)


@capture_activations.case("it returns the output of each named module, and of no other")
def named_outputs(answer: Answer, draw: Draw) -> None:
    model = Net(draw)
    x = batch(draw, model.inputs)
    outputs = _outputs(model, x)
    result = expect_container(answer(model, list(_NAMES), x.clone()), dict)
    expected = {name: outputs[name] for name in _NAMES}
    missing, extra = expected.keys() - result.keys(), result.keys() - expected.keys()
    kinds = None if all(isinstance(value, Tensor) for value in result.values()) else NOT_A_TENSOR
    with otherwise(NAMES_MISSING if missing else EXTRA_NAMES if extra else kinds):
        expect_close(
            moved(result, x.device),
            expected,
            mistakes={SHARED_NAME: {_NAMES[-1]: outputs["head"]}},
            given=f"The names are {_NAMES}.",
        )
    second = expect_container(answer(model, ["body.1"], -x), dict)
    expect(second is not result, "The second call changed the result of the first.", RESULT_SHARED)
    with otherwise(EXTRA_NAMES if "body.1" in second and len(second) > 1 else None):
        expect_close(moved(second, x.device), {"body.1": _outputs(model, -x)["body.1"]}, "the result of a second call")
    expect_close(moved(result, x.device), expected, "the first result", given="Your function was called again.")


@capture_activations.case("each output is a detached copy, which an in-place ReLU cannot change")
def detached_copies(answer: Answer, draw: Draw) -> None:
    model = Net(draw, in_place=True)
    x = batch(draw, model.inputs)
    output = _outputs(model, x)["body.0"]
    for trains in (True, False):
        model.body[0].requires_grad_(trains)
        result = _captured(answer, model, ["body.0", "body.1"], x)
        expect_close(
            result,
            {"body.0": output, "body.1": output.relu()},
            mistakes={OUTPUT_OVERWRITTEN: {"body.0": output.relu(), "body.1": output.relu()}},
            given=f"`body.0` is {'' if trains else 'frozen, and is '}followed by `nn.ReLU(inplace=True)`.",
        )
        expect_detached(result)


@capture_activations.case("an output keeps its shape and dtype, and `names` may be empty")
def any_output(answer: Answer, draw: Draw) -> None:
    tokens, length, width = draw.sizes(3)
    model = draw.module(nn.Sequential(nn.Identity(), nn.Embedding(tokens, width)))
    table = model.get_parameter("1.weight").detach()
    x = draw.integers(draw.size(), length, below=tokens)
    with error_named(INPUT_CONVERTED, "scalar types: Long|only Tensors of floating point"):
        expect_close(_captured(answer, model, ["1"], x), {"1": table[x]})
    one = {"1": table[x[:1]]}
    squeezed = {AXIS_SQUEEZED: {"1": one["1"][0]}}
    expect_close(_captured(answer, model, ["1"], x[:1]), one, mistakes=squeezed, given="The batch has one sample.")
    with otherwise(EXTRA_NAMES):
        expect_close(_captured(answer, model, [], x), {}, given="`names` is empty.")

    device = draw.device_for(torch.float64)
    x, table = x.to(device), table.to(device, torch.float64)
    result = _captured(answer, model.to(device, torch.float64), ["0", "1"], x)
    expect_close(result, {"0": x, "1": table[x]}, given="`x` holds integers, and the model is in float64.")


@capture_activations.case("it calls the model once, in the mode that the model is in")
def one_call(answer: Answer, draw: Draw) -> None:
    model = Net(draw)
    with expect_one_call(model, model.head):
        _captured(answer, model, _NAMES, batch(draw, model.inputs))

    x = draw.normal(draw.size(4, 7), draw.size()) + 3
    normed = draw.module(nn.Sequential(nn.BatchNorm1d(x.shape[1])))
    normed.get_buffer("0.running_mean").fill_(-2)  # Or evaluation mode would look like keeping the input.
    with torch.no_grad():
        training, evaluating = (copy.deepcopy(normed).train(mode)(x) for mode in (True, False))
    result = _captured(answer, normed, ["0"], x)
    expect_close(result, {"0": training}, mistakes={OTHER_MODE: {"0": evaluating}}, given="Layer 0 is a BatchNorm.")


@capture_activations.case(NO_TRACE)
def no_trace(answer: Answer, draw: Draw) -> None:
    model = Net(draw)
    x = batch(draw, model.inputs)
    with expect_no_trace(model, x):
        _captured(answer, model, _NAMES, x)


@capture_activations.case(NO_TRACE_AFTER_ERROR)
def no_trace_after_error(answer: Answer, draw: Draw) -> None:
    model = Net(draw)
    x = batch(draw, model.inputs)
    # The tripwire's own forward hook is never called, so a hook that removes itself would stay there.
    expect_no_trace_after_error(model, x, lambda: answer(model, [*_NAMES, "tripwire"], x), "forward")

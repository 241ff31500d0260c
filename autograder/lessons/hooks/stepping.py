"""Post-accumulate hooks that update each parameter during the backward pass."""

import copy
from collections.abc import Iterable

import torch
from torch import nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import REQUIRES_GRAD_CHANGED, SCALAR_SLICED
from autograder.lessons import mistakes as shared
from autograder.lessons.awkward import network
from autograder.lessons.hooks.exercise import hook_exercise
from autograder.lessons.hooks.mistakes import GRAD_READ_TOO_EARLY
from autograder.lessons.hooks.models import Net, batch, gradients, stored_gradients
from autograder.lessons.hooks.traces import expect_container, expect_no_trace, remove, run_failing_passes
from autograder.lessons.oracles import weights

PARAMETER_FOR_GRADIENT = Mistake(
    "parameter-taken-for-gradient",
    "Your update uses the parameter in place of its gradient.",
    "The argument of a post-accumulate hook is the parameter. The gradient is in its `.grad`.",
)
NO_HOOKS = Mistake(
    "no-hooks",
    "No parameter has a hook.",
    "Register one on each parameter whose `requires_grad` is true. `parameters` may be a generator, which is empty "
    "after its first use. To use it twice, make a list of it first.",
)
NOTHING_MOVED = Mistake(
    "nothing-moved",
    "The backward pass changed no parameter.",
    "The hook must run after `.grad` is stored, and it must change the parameter in place. `p = p - ...` only "
    "binds a local name to a new tensor. Use the hook's own argument, not the variable of a loop around it.",
)
GRADIENT_KEPT = Mistake(
    "gradient-kept",
    "A gradient is still stored after the backward pass.",
    "Then no memory is saved. Set `.grad` to `None` in a post-accumulate hook; any earlier hook runs before the "
    "gradient is stored.",
)
RETURNED_A_VALUE = Mistake(
    "hook-returned-a-value",
    "Your post-accumulate hook returned something.",
    "This kind of hook works in place and must return `None`. Note that a `lambda` returns its expression.",
)
FROZEN_NOT_SKIPPED = Mistake(
    "frozen-not-skipped",
    "You registered a hook on a frozen parameter.",
    "Only a tensor that requires a gradient can have a hook. Test `requires_grad` first.",
)
LATER_UPDATE_WRONG = Mistake(
    "later-update-wrong",
    "The first update is right, but a later one is not.",
    "Plain SGD remembers nothing: it has no momentum, and its rate stays the same. The hooks must stay registered.",
)
SOME_STUCK = Mistake(
    "some-parameters-stuck",
    "Some parameters moved, but others that have a gradient did not.",
    "Every parameter that requires a gradient needs a hook, and the hook must update its own argument. A `break` or "
    "`return` in the loop leaves out the rest.",
)
WAITS_FOR_ALL = Mistake(
    "waits-for-all-gradients",
    "Nothing moves when one of the parameters gets no gradient.",
    "The hook of a frozen or unused parameter never runs. Let each hook update its own parameter at once.",
)
CALLS_INTERFERE = shared.CALLS_INTERFERE.because(
    "One call works, but two calls with different rates do not. Each call's hooks keep their own `lr`. Do "
    "not store it, or the handles, in a global variable."
)
NOT_A_SEQUENCE = shared.NEEDS_A_LIST.because(
    "`parameters` may be any iterable. `model.parameters()` is a generator, which has no length and no "
    "index. Loop over it once, or make a list of it."
)
NOTHING_TO_TRAIN = Mistake(
    "nothing-to-train-refused",
    "Your code fails when there is no parameter to train.",
    "An optimizer refuses an empty list. With no trainable parameter, the result is an empty list of handles.",
)

step_in_backward = hook_exercise(
    "step_in_backward",
    errors={
        GRAD_READ_TOO_EARLY: r"unsupported operand.*'NoneType'|must be Tensor, not NoneType",
        NOT_A_SEQUENCE: "'generator' (has no len|object is not (subscriptable|reversible))",
        NOTHING_TO_TRAIN: "optimizer got an empty parameter list",
        SCALAR_SLICED: r"slice\(\) cannot be applied to a 0-dim",
        RETURNED_A_VALUE: "hooks should return None",
        FROZEN_NOT_SKIPPED: "cannot register a hook on a tensor that doesn't require gradient",
    },
    hints=[
        "One hook function serves every parameter, because a post-accumulate hook gets the parameter as its argument.",
        "In the hook, change the parameter in place, as SGD would. Then clear its `.grad`. Return nothing.",
        "Register it on each parameter that requires a gradient, and collect the handles in a list.",
    ],
)


def _register(answer: Answer, parameters: Iterable[nn.Parameter], lr: float) -> list[object]:
    return expect_container(answer(parameters, lr), list)


def _expect_sgd(answer: Answer, draw: Draw, model: nn.Module, width: int, steps: int, stuck: Mistake) -> None:
    """`stuck` is the mistake to name if nothing moves."""
    lr, twin = draw.number(0.05, 0.09), copy.deepcopy(model)
    _handles = _register(answer, model.parameters(), lr)
    hooked = any(p._post_accumulate_grad_hooks or p._backward_hooks for p in model.parameters())
    expect(hooked, "The check passed `model.parameters()`.", NO_HOOKS)
    for (name, parameter), original in zip(model.named_parameters(), twin.parameters(), strict=True):
        changed = f"Your code changed `{name}.requires_grad`."
        expect(parameter.requires_grad == original.requires_grad, changed, REQUIRES_GRAD_CHANGED)
    for step in range(1, steps + 1):
        x, before = batch(draw, width), weights(twin)
        found = {name: one for name, one in gradients(twin, twin(x).sum()).items() if one is not None}
        expected = {name: value - lr * found[name] if name in found else value for name, value in before.items()}
        for name in found:
            twin.get_parameter(name).data = expected[name].clone()

        model(x).sum().backward()
        shrunk = {name: value * (1 - lr) if name in found else value for name, value in before.items()}
        mistakes = {PARAMETER_FOR_GRADIENT: shrunk, stuck: before}
        after = weights(model)
        still = [torch.equal(after[name], before[name]) for name in found if not expected[name].allclose(before[name])]
        with otherwise(LATER_UPDATE_WRONG if step > 1 else SOME_STUCK if any(still) and not all(still) else None):
            what = f"the model after backward pass {step}"
            expect_close(after, expected, what, mistakes=mistakes if step == 1 else None, start=before)
        for name, gradient in stored_gradients(model).items():
            expect(gradient is None, f"`{name}.grad` should be None.", GRADIENT_KEPT)


@step_in_backward.case("each backward pass makes one SGD update and leaves no gradient")
def trains(answer: Answer, draw: Draw) -> None:
    model = Net(draw)
    _expect_sgd(answer, draw, model, model.inputs, steps=2, stuck=NOTHING_MOVED)


@step_in_backward.case("a tied weight gets one update, and a frozen or unused parameter gets none")
def awkward_model(answer: Answer, draw: Draw) -> None:
    inputs, outputs = draw.sizes(2)
    model = network(draw, inputs, outputs, without=["batch_norm"])
    model.get_parameter("body.0.bias").requires_grad_(False)  # Not only the last one, so that stopping there shows.
    _expect_sgd(answer, draw, model, inputs, steps=1, stuck=WAITS_FOR_ALL)


@step_in_backward.case("`parameters` may be any iterable, and each call has its own rate")
def any_parameters(answer: Answer, draw: Draw) -> None:
    dtype = torch.float64
    for rates in ([0.3], [0.3, 0.7]):
        start = [draw.normal(*shape, dtype=dtype).contiguous() for shape in [(), draw.sizes(3)]]
        slopes = [100 * draw.normal(*value.shape, dtype=dtype) for value in start]
        held = [nn.Parameter(value.clone()) for value in start]
        groups = [held] if len(rates) == 1 else [held[:1], held[1:]]
        _handles = [_register(answer, tuple(group), lr) for group, lr in zip(groups, rates, strict=True)]
        ((held[0] * slopes[0]) + (held[1] * slopes[1]).sum()).backward()
        expected = [start[0] - rates[0] * slopes[0], start[1] - rates[-1] * slopes[1]]
        with otherwise(CALLS_INTERFERE if len(rates) > 1 else None):
            given = "The first parameter is a single number, and the second has three axes."
            expect_close(
                [p.detach() for p in held], expected, "the parameters", tolerance=1e-4, start=start, given=given
            )
    for handle in _register(answer, [nn.Parameter(draw.normal(2), requires_grad=False)], 0.1):
        remove(handle, "an item of the result")


@step_in_backward.case("removing the handles leaves no trace, even after a pass that failed")
def no_trace(answer: Answer, draw: Draw) -> None:
    model = Net(draw)
    x = batch(draw, model.inputs)
    with expect_no_trace(model, x, trains=True):
        handles = _register(answer, model.parameters(), 0.1)
        model(x).sum().backward()
        run_failing_passes(model, x)
        for handle in handles:
            remove(handle, "an item of the result")

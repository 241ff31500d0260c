"""Post-accumulate hooks that update each parameter during the backward pass."""

import copy

from torch import nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, expect_type
from autograder.lessons.hooks.exercise import HookExercise
from autograder.lessons.hooks.mistakes import GRAD_READ_TOO_EARLY
from autograder.lessons.hooks.models import Net, batch, gradients, stored_gradients
from autograder.lessons.hooks.traces import expect_no_trace, remove, run_failing_passes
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
    "binds a local name to a new tensor.",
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

step_in_backward = HookExercise(
    "step_in_backward",
    errors={
        GRAD_READ_TOO_EARLY: r"unsupported operand.*'NoneType'|must be Tensor, not NoneType",
        RETURNED_A_VALUE: "hooks should return None",
        FROZEN_NOT_SKIPPED: "cannot register a hook on a tensor that doesn't require gradient",
    },
    hints=[
        "One hook function serves every parameter, because a post-accumulate hook gets the parameter as its argument.",
        "In the hook, change the parameter in place, as SGD would. Then clear its `.grad`. Return nothing.",
        "Register it on each parameter that requires a gradient, and collect the handles in a list.",
    ],
)


def _expect_sgd(answer: Answer, draw: Draw, model: nn.Module, steps: int) -> None:
    lr, twin = draw.number(0.05, 0.2), copy.deepcopy(model)
    _handles = expect_type(answer(model.parameters(), lr), list)
    hooked = any(p._post_accumulate_grad_hooks or p._backward_hooks for p in model.parameters())
    expect(hooked, "The check passed `model.parameters()`.", NO_HOOKS)
    for (name, parameter), original in zip(model.named_parameters(), twin.parameters(), strict=True):
        expect(parameter.requires_grad == original.requires_grad, f"Your code changed `{name}.requires_grad`.")
    for step in range(1, steps + 1):
        x, before = batch(draw), weights(twin)
        found = gradients(twin, twin(x).sum())
        expected = {name: value - lr * found[name] if name in found else value for name, value in before.items()}
        twin.load_state_dict(expected, strict=False)  # A reused layer has a second name, which is not needed.

        model(x).sum().backward()
        shrunk = {name: value * (1 - lr) if name in found else value for name, value in before.items()}
        expect_close(
            weights(model),
            expected,
            f"the model after backward pass {step}",
            mistakes={PARAMETER_FOR_GRADIENT: shrunk, NOTHING_MOVED: before},
        )
        for name, gradient in stored_gradients(model).items():
            expect(gradient is None, f"`{name}.grad` should be None.", GRADIENT_KEPT)


@step_in_backward.case("each backward pass makes one SGD update and leaves no gradient")
def trains(answer: Answer, draw: Draw) -> None:
    _expect_sgd(answer, draw, draw.module(Net()), steps=3)


@step_in_backward.case("a layer that runs twice gets one update, from its whole gradient")
def reused_layer(answer: Answer, draw: Draw) -> None:
    layer = nn.Linear(3, 3)
    _expect_sgd(answer, draw, draw.module(nn.Sequential(layer, nn.Tanh(), layer)), steps=1)


@step_in_backward.case("frozen parameters are skipped")
def frozen(answer: Answer, draw: Draw) -> None:
    model = draw.module(Net())
    model.body[2].requires_grad_(False)
    _expect_sgd(answer, draw, model, steps=1)


@step_in_backward.case("removing the handles leaves no trace, even after a pass that failed")
def no_trace(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(Net()), batch(draw)
    with expect_no_trace(model, x, trains=True):
        handles = expect_type(answer(model.parameters(), 0.1), list)
        model(x).sum().backward()
        run_failing_passes(model, x)
        for handle in handles:
            remove(handle, "an item of the result")

"""A tensor hook that edits a parameter's gradient."""

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, OneOf, expect_close, expect_follows_device, expect_unchanged
from autograder.lessons.hooks.exercise import HookExercise
from autograder.lessons.hooks.mistakes import EDIT_LOST, GRAD_READ_TOO_EARLY, GRADIENT_EDITED_IN_PLACE
from autograder.lessons.hooks.models import Net, batch
from autograder.lessons.hooks.traces import expect_no_trace, remove, run_failing_passes

WEIGHTS_CLAMPED = Mistake(
    "weights-clamped",
    "You changed the parameter itself, not its gradient.",
    "A hook from `register_hook` gets the gradient as its argument. A post-accumulate hook gets the parameter.",
)
ONE_SIDE = Mistake(
    "one-side-clamped",
    "The gradient is clamped on one side only.",
    "A large negative gradient moves the weight as far as a large positive one. Give `clamp` both limits.",
)
TOTAL_CLAMPED = Mistake(
    "total-clamped",
    "You clamped the total in `.grad`, not the gradient of each pass.",
    "A post-accumulate hook runs after the new gradient has been added. `register_hook` gets it before that.",
)
NOT_A_MODULE = Mistake(
    "module-hook-on-tensor",
    "You called a module's hook method on a tensor.",
    "`register_full_backward_hook` and the forward hooks belong to `nn.Module`. A tensor has `register_hook`.",
)

clamp_gradient = HookExercise(
    "clamp_gradient",
    errors={
        GRAD_READ_TOO_EARLY: r"'NoneType' object has no attribute '(clamp|clip|data|detach|clone)"
        r"|(clamp|clip)_?\(\).*NoneType",
        NOT_A_MODULE: r"'(Parameter|Tensor)' object has no attribute 'register_(full_backward|backward|forward)",
    },
    hints=[
        "A parameter is a tensor, so it takes a tensor hook. The hook's one argument is the new gradient.",
        "Return a clamped copy from the hook. Methods that end in `_` work in place, so avoid them here.",
    ],
)


def _problem(draw: Draw) -> tuple[nn.Parameter, float, Tensor]:
    """The gradient has entries above, below and between the limits. The weights are all above them."""
    limit = draw.number(0.5, 1.5)
    signs = draw.uniform(2, 3, low=1, high=1.2)
    gradient = limit * signs * signs.new_tensor(draw.shuffled([3, -2, 0.7, -0.6, 1.5, -4])).reshape(2, 3)
    return nn.Parameter(draw.uniform(2, 3, low=2, high=3)), limit, gradient


def _clamped(gradient: Tensor, limit: float) -> Tensor:
    return torch.where(gradient.abs() > limit, limit * gradient.sign(), gradient)


@clamp_gradient.case("each entry of the gradient is clamped, and the parameter keeps its values")
def clamps(answer: Answer, draw: Draw) -> None:
    parameter, limit, gradient = _problem(draw)
    with expect_unchanged(WEIGHTS_CLAMPED, parameter=parameter):
        _handle = answer(parameter, limit)
        (parameter * gradient).sum().backward()
    expect_close(
        parameter.grad,
        _clamped(gradient, limit),
        "`parameter.grad`",
        mistakes={EDIT_LOST: gradient, ONE_SIDE: OneOf(gradient.clamp(max=limit), gradient.clamp(min=-limit))},
        given=f"The limit is {limit}.",
    )


@clamp_gradient.case("each pass is clamped before it is added to `.grad`")
def each_pass(answer: Answer, draw: Draw) -> None:
    parameter, limit, gradient = _problem(draw)
    _handle = answer(parameter, limit)
    for factor in (1, 2):
        (parameter * factor * gradient).sum().backward()
    first = _clamped(gradient, limit)
    expect_close(
        parameter.grad,
        first + _clamped(2 * gradient, limit),
        "`parameter.grad` after two backward passes",
        mistakes={TOTAL_CLAMPED: _clamped(first + 2 * gradient, limit)},
        given=f"The limit is {limit}.",
    )


@clamp_gradient.case("no other tensor's gradient changes")
def other_branch(answer: Answer, draw: Draw) -> None:
    parameter, limit, gradient = _problem(draw)
    other = torch.zeros_like(gradient, requires_grad=True)
    _handle = answer(parameter, limit)
    # The product delays the other branch, so that the hook runs first on the gradient that they share.
    ((1 * other + parameter) * gradient).sum().backward()
    expect_close(
        other.grad,
        gradient,
        "`other.grad`",
        mistakes={GRADIENT_EDITED_IN_PLACE: _clamped(gradient, limit)},
        given="The loss uses `other + parameter`.",
    )


@clamp_gradient.case("`remove()` on the handle leaves no trace, even after a pass that failed")
def no_trace(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(Net()), batch(draw)
    with expect_no_trace(model, x):
        handle = answer(model.head.bias, 0.5)
        model(x).sum().backward()
        run_failing_passes(model, x)
        remove(handle)


@clamp_gradient.case("it works on any device")
def any_device(answer: Answer, draw: Draw) -> None:
    weights, limit, gradient = _problem(draw)

    def call(device: torch.device) -> object:
        parameter = nn.Parameter(weights.detach().cpu().to(device))
        _handle = answer(parameter, limit)
        (parameter * gradient.cpu().to(device)).sum().backward()
        return parameter.grad

    expect_follows_device(call)

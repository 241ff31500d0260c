"""A tensor hook that edits a parameter's gradient."""

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, OneOf, expect_close, expect_follows_device, expect_unchanged
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import SCALAR_SLICED
from autograder.lessons import mistakes as shared
from autograder.lessons.hooks.exercise import hook_exercise
from autograder.lessons.hooks.mistakes import EDIT_LOST, GRAD_READ_TOO_EARLY, GRADIENT_EDITED_IN_PLACE
from autograder.lessons.hooks.models import Net, batch
from autograder.lessons.hooks.traces import expect_no_trace, remove, run_failing_passes
from autograder.lessons.mistakes import GRADIENTS_LEFT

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
LATER_PASS_WRONG = Mistake(
    "later-pass-wrong",
    "The first backward pass is right, but the second is not.",
    "Each pass is clamped by itself, in the same way. Use only the hook's argument: `.grad` holds the earlier passes. "
    "The hook must also stay registered.",
)
OUTLIER_MISSED = Mistake(
    "single-outlier-wrong",
    "Your hook is wrong when only one entry is outside the range.",
    "Clamp in every pass. A test before it, on the largest value, a mean or a norm, can miss an entry.",
)
HOOK_ON_DETACHED = Mistake(
    "hook-on-detached-tensor",
    "You put the hook on a tensor that needs no gradient.",
    "`.data`, `.detach()` and `.grad` give other tensors. Register the hook on `parameter` itself.",
)
EDGE_VALUES = Mistake(
    "clamp-by-arithmetic",
    "Your hook is right for ordinary values, but not for a zero or an infinity.",
    "0 divided by 0 is NaN, and so is 0 times infinity. `clamp` only compares, so it has no such trouble.",
)
ZERO_LIMIT = Mistake(
    "zero-limit-ignored",
    "A limit of 0 does not give a gradient of 0.",
    "0 is a limit like any other. Note that `if limit:` and `limit or ...` take it for no limit.",
)
LIMIT_SHARED = shared.CALLS_INTERFERE.because(
    "The second call changed what the first hook does. Each hook keeps its own `limit`. Do not store it, or "
    "the handle, in a global variable."
)
DTYPE_CHANGED = Mistake(
    "gradient-dtype-changed",
    "Your hook returned a gradient of another dtype.",
    "The new gradient must have the dtype of the old one. `.float()` and a newly made tensor can both change it.",
)

clamp_gradient = hook_exercise(
    "clamp_gradient",
    errors={
        GRAD_READ_TOO_EARLY: r"'NoneType' object has no attribute '(clamp|clip|data|detach|clone|register_hook)"
        r"|(clamp|clip)_?\(\).*NoneType",
        DTYPE_CHANGED: r"changed the type of value \(was (torch\.|CPU)Double\w* got",
        SCALAR_SLICED: r"slice\(\) cannot be applied to a 0-dim",
        HOOK_ON_DETACHED: "hook on a tensor that doesn't require gradient",
        NOT_A_MODULE: r"'(Parameter|Tensor)' object has no attribute 'register_(full_backward|backward|forward)",
    },
    hints=[
        "A parameter is a tensor, so it takes a tensor hook. The hook's one argument is the new gradient.",
        "Return a clamped copy from the hook. Methods that end in `_` work in place, so avoid them here.",
    ],
)


def _problem(draw: Draw) -> tuple[nn.Parameter, float, Tensor]:
    """The gradient has entries above, below and between the limits. The weights are all above them."""
    limit = draw.choice([draw.number(0.4, 0.8), draw.number(1.2, 1.8)])
    shape = draw.sizes(2, 2, 4)
    factors = draw.shuffled(([3, -2, 0.7, -0.6, 1.5, -4] * 2)[: shape[0] * shape[1]])
    sizes = draw.uniform(*shape, low=1, high=1.2)
    gradient = draw.laid_out(limit * sizes * sizes.new_tensor(factors).reshape(shape))
    return nn.Parameter(draw.uniform(*shape, low=2, high=3).contiguous()), limit, gradient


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
    first, given = _clamped(gradient, limit), f"The limit is {limit}."
    (parameter * gradient).sum().backward()
    expect_close(parameter.grad, first, "`parameter.grad`", given=given)
    (parameter * 2 * gradient).sum().backward()
    with otherwise(LATER_PASS_WRONG):
        expect_close(
            parameter.grad,
            first + _clamped(2 * gradient, limit),
            "`parameter.grad` after two backward passes",
            mistakes={TOTAL_CLAMPED: _clamped(first + 2 * gradient, limit)},
            given=given,
        )

    parameter = nn.Parameter(parameter.detach())
    parameter.grad = gradient.contiguous().clone()
    _handle = answer(parameter, limit)
    with otherwise(GRADIENTS_LEFT):
        expect_close(parameter.grad, gradient, "`parameter.grad`", given="It held a gradient before your call.")


@clamp_gradient.case("it works for any limit, any gradient and any parameter")
def any_values(answer: Answer, draw: Draw) -> None:
    _, limit, gradient = _problem(draw)

    def expect_clamped(gradient: Tensor, limit: float, given: str = "", other_limit: float = 0) -> None:
        parameter = nn.Parameter(gradient.new_ones(gradient.shape))
        _handles = answer(parameter, limit), other_limit and answer(nn.Parameter(gradient.new_ones(1)), other_limit)
        (parameter * gradient).sum().backward()
        given = f"The limit is {limit}. {given}".strip()
        expect_close(parameter.grad, _clamped(gradient, limit), "`parameter.grad`", tolerance=1e-4, given=given)

    expect_clamped(gradient, limit)
    with otherwise(OUTLIER_MISSED):
        for sign in (1, -1):
            expect_clamped(gradient.new_tensor([-0.2, 5.5, -0.3]) * sign, 5, "Only one entry is outside the range.")
    with otherwise(LIMIT_SHARED):
        expect_clamped(gradient, limit, "Another parameter then got the limit 9.", 9)
    with otherwise(EDGE_VALUES):
        expect_clamped(gradient.new_tensor([0, torch.inf, -torch.inf]), limit, "The gradient is [0, inf, -inf].")
    with otherwise(ZERO_LIMIT):
        expect_clamped(gradient, 0)
    single = gradient.min().to(draw.device_for(torch.float64), torch.float64)
    expect_clamped(single, limit, "The parameter is a single number, in float64.")


@clamp_gradient.case("no other tensor's gradient changes")
def other_branch(answer: Answer, draw: Draw) -> None:
    parameter, limit, gradient = _problem(draw)
    other = torch.zeros_like(parameter, requires_grad=True)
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
    model = Net(draw)
    x = batch(draw, model.inputs)
    with expect_no_trace(model, x, stores=True):
        handle = answer(model.head.weight, 0.01)
        model(x).sum().backward()
        run_failing_passes(model, x)
        remove(handle)


@clamp_gradient.case("it works on any device")
def any_device(answer: Answer, draw: Draw) -> None:
    weights, limit, gradient = _problem(draw)

    def call(device: torch.device) -> object:
        parameter = nn.Parameter(weights.detach().cpu().to(device))
        _handle = answer(parameter, limit)
        (parameter * gradient.cpu().contiguous().to(device)).sum().backward()
        return parameter.grad

    expect_follows_device(call)

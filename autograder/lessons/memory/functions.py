"""Backward passes that the learner writes: a true one, and a straight-through one."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_raises,
    expect_type,
    expect_unchanged,
    new_exercise,
)
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import GRAPH_CUT, INPUT_CHANGED
from autograder.lessons.memory.common import FUNCTION_ERRORS, only_here, weighted_sum
from autograder.lessons.memory.meter import Meter
from autograder.lessons.memory.sweeps import SWEEP, Swept, flip, saying
from autograder.lessons.mistakes import CALLS_INTERFERE, NAN_GRADIENT, PRECISION_LOST, RESHAPE_DOES_NOT_FIT

GRAD_OUTPUT_IGNORED = Mistake(
    "right-only-for-a-sum",
    "Your gradient is right only when `grad_output` is all ones.",
    "By the chain rule, each value of the derivative is multiplied by its own value of `grad_output`, before any sum.",
)
BROADCAST_NOT_SUMMED = Mistake(
    "broadcast-not-summed",
    "Your `Function` goes wrong for a `beta` that is broadcast.",
    "A value that was broadcast gets the sum of the gradients of all its uses, not their mean. Any axis may have been "
    "broadcast. `sum_to_size` finds them all.",
)
ONE_INPUT_ONLY = Mistake(
    "needs-both-gradients",
    "Your gradient is right only when both `x` and `beta` need one.",
    "`ctx.needs_input_grad` has one entry for each argument, in order. You may also return both gradients every time.",
)
TOO_MUCH_SAVED = Mistake(
    "too-much-saved",
    "You keep more for the backward pass than the exercise allows.",
    "Save only `x` and `beta` themselves, and compute the sigmoid again in `backward`. `clone()` makes a copy, and "
    "`contiguous()` may make one too.",
)
KEPT_ON_CTX = Mistake(
    "tensor-kept-after-backward",
    "A tensor that you kept for the backward pass is still in memory after it.",
    "An attribute of `ctx` lives as long as the result does, and a global variable lives longer. Autograd frees what "
    "you give to `ctx.save_for_backward`, and notices if it was changed in place. So save every tensor that way, also "
    "a small one.",
)
RANGE_ROUNDED = Mistake(
    "range-off-by-rounding",
    "Your test for the range is wrong for a value within a rounding error of the limit.",
    "Compare `x` itself with `limit`. A division by `step`, another dtype or a small margin moves the border a little.",
)
NO_FUNCTION = Mistake(
    "no-function",
    "Your result does not come from a `Function`.",
    "Call `Swish.apply`. Without it, autograd records each operation, and never calls your `backward`.",
)
NOT_FINITE = NAN_GRADIENT.because(
    "`exp` overflows for a large input, and a division by `x` or `beta` fails at 0. `s * (1 - s)` has neither problem."
)
NOT_A_NUMBER = Mistake(
    "swish-not-finite",
    "Your `forward` gives NaN or an infinity for finite inputs.",
    "`exp` overflows for a large input, and a division by `beta` fails at 0. `torch.sigmoid` is safe everywhere.",
)
GRAD_OUTPUT_CHANGED = INPUT_CHANGED.because(
    "Another branch of the graph may get the same `grad_output`. Compute a new tensor: no `*=`, and no `t[mask] = 0`."
)

swish = new_exercise(
    "swish",
    kind=Swept,
    errors={
        **FUNCTION_ERRORS,
        RESHAPE_DOES_NOT_FIT.because(
            "Any axis of `beta` may have been broadcast. `sum_to_size` sums over just those."
        ): r"shape '.*' is invalid for input of size",
    },
    hints=[
        "`forward` saves both arguments and returns the formula. `backward` computes the sigmoid again from them.",
        "`x` is in the formula twice, as a factor and inside the sigmoid. So its gradient has two terms.",
        "First find the gradient for `z = beta * x`: it is `grad_output` times `x` times the sigmoid's derivative. It "
        "reaches `x` multiplied by `beta`, and `beta` multiplied by `x`.",
    ],
)
quantise = new_exercise(
    "quantise",
    kind=Swept,
    errors=FUNCTION_ERRORS,
    hints=[
        "For the values: clamp, divide by `step`, round, and multiply by `step`.",
        "The backward pass needs one bool for each value: was it in range *before* it was clamped and rounded?",
        "A `Function` can save that mask, and multiply `grad_output` by it. Its `backward` returns three things. "
        "`clamp` must not be recorded, because it saves its whole input.",
    ],
)
_SMALL = 32  # Bytes for a few numbers that an answer keeps as tensors.


@contextmanager
def _grad_output_unchanged(output: Tensor) -> Iterator[None]:
    seen: list[tuple[Tensor, Tensor]] = []
    handle = output.register_hook(lambda gradient: seen.append((gradient, gradient.clone())))
    yield
    handle.remove()
    expect(all(torch.equal(*pair) for pair in seen), "Your code wrote into `grad_output`.", GRAD_OUTPUT_CHANGED)


def _gradients(output: Tensor, inputs: dict[str, Tensor], *, ones: bool = False) -> dict[str, Tensor | None]:
    expect(output.requires_grad, "The result does not require a gradient.", GRAPH_CUT)
    wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    loss = (output * torch.ones_like(output)).sum() if ones else weighted_sum(output)
    with _grad_output_unchanged(output):
        found = torch.autograd.grad(loss, list(wanted.values()), allow_unused=True)
    return dict(zip(wanted, found, strict=True))


def _expect_frugal(call: Callable[..., object], inputs: list[Tensor], limit: int, too_much: Mistake) -> None:
    """The answer gets copies that only it can keep alive, as it does with the output of an earlier layer."""
    leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
    with Meter() as meter:
        copies = [leaf.clone() for leaf in leaves]
        storages = [weakref.ref(copy.untyped_storage()) for copy in copies]
        loss = expect_type(call(*copies), Tensor).sum()
        del copies
        kept = meter.kept() - loss.nbytes
        expect(loss.requires_grad, "The result does not require a gradient.", GRAPH_CUT)
        loss.backward()
        for leaf in leaves:
            leaf.grad = None
        left = meter.kept() - loss.nbytes
        del loss
        meter.kept()
    # An input that outlives the graph is held by something else, such as a list that the learner keeps for debugging.
    elsewhere = sum(storage.nbytes() for alive in storages if (storage := alive()) is not None)
    kept, left = kept - elsewhere, left - elsewhere
    evidence = (
        f"`x` has {inputs[0].numel()} values in {inputs[0].dtype}. You keep {kept} bytes, and the limit is {limit}."
    )
    expect(kept <= limit + _SMALL, evidence, too_much)
    expect(left <= _SMALL, f"After the backward pass, {left} bytes are still alive.", KEPT_ON_CTX)


def _expect_calls_apart(call: Callable[[Tensor], object], first: Tensor, second: Tensor) -> None:
    """The gradient of one call must be the same if another call comes before its backward pass."""
    found = []
    for is_alone in (True, False):
        x = first.detach().clone().requires_grad_()
        output = expect_type(call(x.clone()), Tensor)
        if not is_alone:
            call(second.detach().clone().requires_grad_().clone())
        found.append(_gradients(output, {"x": x})["x"])
    with otherwise(CALLS_INTERFERE.because("Keep what `backward` needs with `ctx`. Each call has its own.")):
        expect_close(found[1], found[0], "the gradient of the first call", given="A second call came before it.")


def _comes_from_a_function(node: Any) -> bool:
    if node is None or isinstance(node, BackwardCFunction):
        return node is not None
    return any(_comes_from_a_function(after) for after, _ in node.next_functions)


def _expect_digits(actual: object, expected: Tensor, what: str, given: str) -> None:
    """Roughly first, so that a loss of precision is not blamed on whatever else is hard in the case."""
    expect_close(actual, expected, what, given=given, tolerance=1e-4)
    with otherwise(PRECISION_LOST):
        expect_close(actual, expected, what, given=given, tolerance=1e-10 if expected.dtype == torch.float64 else None)


def _expect_swish(answer: Answer, x: Tensor, beta: Tensor, needs: str = "x beta", *, ones: bool = False) -> None:
    pairs = (("x", x), ("beta", beta))
    inputs = {name: tensor.detach().clone().requires_grad_(name in needs.split()) for name, tensor in pairs}
    exact = {name: tensor.detach().cpu().double().requires_grad_() for name, tensor in pairs}
    expected = exact["x"] * (1 + torch.tanh(exact["beta"] * exact["x"] / 2)) / 2
    right = _gradients(expected, exact, ones=ones)
    given = f"`x` had the shape {tuple(x.shape)}, and `beta` had {tuple(beta.shape)}."
    with expect_unchanged(**inputs):
        with Meter() as meter:
            output = expect_type(answer(*inputs.values()), Tensor)
            extra = meter.kept() - output.untyped_storage().nbytes()
        expect(output.isfinite().all(), f"The result is not finite. {given}", NOT_A_NUMBER)
        _expect_digits(output, expected.to(x), "the result", given)
        gradients = _gradients(output, inputs, ones=ones)
    expect(_comes_from_a_function(output.grad_fn), "Your result has no `Function` in its graph.", NO_FUNCTION)
    after_a_sum = partial(_expect_swish, answer, x, beta, needs, ones=True)
    for name, gradient in gradients.items():
        is_finite = gradient is None or bool(gradient.isfinite().all())
        expect(is_finite, f"The gradient for `{name}` is not finite.", NOT_FINITE)
        with nullcontext() if ones else only_here(GRAD_OUTPUT_IGNORED, after_a_sum):
            _expect_digits(gradient, expect_type(right[name], Tensor).to(x), f"the gradient for `{name}`", given)
    expect(extra <= 0, f"Besides the inputs and the result, {extra} bytes stay after the call. {given}", TOO_MUCH_SAVED)


@swish.case("the result and both gradients are right")
def same_shapes(answer: Answer, draw: Draw) -> None:
    shape = draw.sizes(2)
    _expect_swish(answer, draw.normal(*shape), draw.uniform(*shape, low=0.5, high=2))


@swish.case("`beta` may be broadcast along any axis, in float64 too")
def broadcasts(answer: Answer, draw: Draw) -> None:
    a, b, c = draw.sizes(3)
    x = draw.normal(a, b, c, dtype=torch.float64)
    for shape in [(c,), (), (b, 1), (a, 1, c)]:
        beta = draw.normal(*shape, dtype=torch.float64)
        with only_here(BROADCAST_NOT_SUMMED, partial(_expect_swish, answer, x, beta.expand_as(x))):
            _expect_swish(answer, x, beta)


@swish.case("either input may need no gradient")
def one_gradient(answer: Answer, draw: Draw) -> None:
    x, beta = (draw.normal(2, 3) for _ in range(2))
    with only_here(ONE_INPUT_ONLY, lambda: _expect_swish(answer, x, beta)):
        _expect_swish(answer, x, beta, "x")
        _expect_swish(answer, x, beta, "beta")


@swish.case("the gradients are finite at 0 and at ±200")
def extremes(answer: Answer, draw: Draw) -> None:
    x, beta = draw.normal(5), draw.uniform(5, low=0.6, high=2)
    x[0], x[1], x[2], beta[3] = 0, 200, -200, 0
    _expect_swish(answer, x, beta)
    _expect_swish(answer, x[4], beta[4])


@swish.case("only `x` and `beta` are kept, and the backward pass frees them")
def keeps_the_inputs(answer: Answer, draw: Draw) -> None:
    x = draw.normal(draw.size(8, 12), draw.size(16, 24))
    for needs in ("x", "beta"):
        beta = draw.normal(x.shape[1]).requires_grad_(needs == "beta")
        _expect_frugal(answer, [x.requires_grad_(needs == "x"), beta], x.nbytes + beta.nbytes, TOO_MUCH_SAVED)


@swish.case("each call has its own backward pass")
def swish_twice(answer: Answer, draw: Draw) -> None:
    beta = draw.uniform(4, low=0.5, high=2)
    _expect_calls_apart(lambda x: answer(x, beta.clone()), draw.normal(4), draw.normal(4))


@swish.case(SWEEP)
def any_broadcast(answer: Answer, draw: Draw) -> None:
    for shape in [(), (0, 2), (2, 2), (2, 2, 2)]:
        ends = [shape[start:] for start in range(len(shape) + 1)]
        for part in [part for end in ends for part in product(*((size, 1) for size in end))]:
            dtype, needs = draw.choice([torch.float32, torch.float64]), draw.choice(["x beta", "x beta", "x", "beta"])
            with saying(f"A gradient was needed for: {needs.split()}."):
                _expect_swish(answer, draw.normal(*shape, dtype=dtype), draw.normal(*part, dtype=dtype), needs)
    x = draw.uniform(300, 1, low=-30, high=30).to(draw.device_for(torch.float64)).double()
    x[:3, 0] = x.new_tensor([0, 200, -200])
    beta = x.new_tensor([0, 1e-6, 0.01, -0.01, 1, -1, 10, -10])
    with saying("`x` went from -200 to 200, and `beta` from -10 to 10."):
        _expect_swish(answer, x.expand(300, 8), beta.expand(300, 8))
        _expect_swish(answer, x[:3].float().expand(3, 4), beta[4:].float())
        for one in beta[::2]:
            _expect_swish(answer, x, one)
    expect_close(answer(x.clone(), beta[0].clone()), x / 2, given="`beta` was 0, and neither input needed a gradient.")
    for changed, name in enumerate(["x", "beta"]):
        inputs = [draw.normal().requires_grad_().clone() for _ in range(2)]
        output = expect_type(answer(*inputs), Tensor)
        inputs[changed].detach().add_(1)
        with saying(f"`{name}` had no axes, and was changed after the forward pass. `save_for_backward` notices that."):
            expect_raises(RuntimeError, output.backward, "`backward()`")


def _levels(draw: Draw, step: float, *shape: int, most: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Values between the multiples of `step`, up to `most` of them from 0, and never near a tie."""
    count = torch.Size(shape).numel()
    wholes = draw.labels(count, below=2 * most + 1).reshape(shape) - most
    parts = draw.uniform(*shape, low=0.1, high=0.4) * (1 - 2 * (draw.distinct(*shape) % 2))
    return draw.laid_out((wholes + parts).to(draw.device_for(dtype)).to(dtype) * step)


def _expect_quantised(answer: Answer, x: Tensor, step: float, limit: float, *, ones: bool = False) -> None:
    values, border = x.flatten().tolist(), x.new_tensor(limit).item()
    clamped = (max(-limit, min(value, limit)) for value in values)
    expected = x.new_tensor([value - math.remainder(value, step) for value in clamped]).reshape(x.shape)
    passes = x.new_tensor([-border <= value <= border for value in values]).reshape(x.shape)
    given = f"`step` was {step:g} and `limit` was {limit:g}." + (f" `x` was {x.tolist()}." if len(values) < 7 else "")
    leaf = x.detach().clone().requires_grad_()
    computed = leaf.clone()
    with expect_unchanged(x=computed):
        output = expect_type(answer(computed, step, limit), Tensor)
    _expect_digits(output, expected, "the result", given)
    gradient = _gradients(output, {"x": leaf}, ones=ones)["x"]
    right = _gradients(leaf * passes, {"x": leaf}, ones=ones)["x"]
    after_a_sum = partial(_expect_quantised, answer, x, step, limit, ones=True)
    with nullcontext() if ones else only_here(GRAD_OUTPUT_IGNORED, after_a_sum):
        expect_close(gradient, right, "the gradient of a weighted sum of the result", given=given)


@quantise.case("in range, values are rounded and the gradient passes through")
def in_range(answer: Answer, draw: Draw) -> None:
    step = draw.choice([0.25, 0.5])
    _expect_quantised(answer, _levels(draw, step, 3, 4, most=3), step, 4 * step)


@quantise.case("`x` may be empty, or need no gradient")
def nothing_to_do(answer: Answer, draw: Draw) -> None:
    x = torch.tensor([[0.5, -1.0]], device=draw.device)
    expect_close(answer(x.clone(), 0.5, 1.0), x)
    _expect_quantised(answer, x[:0], 0.5, 1.0)


@quantise.case("out of range, values are clamped and the gradient is 0")
def out_of_range(answer: Answer, draw: Draw) -> None:
    x = _levels(draw, 0.3, 2, 3, 4, most=5, dtype=torch.float64)
    _expect_quantised(answer, x, 0.3, 0.6)
    _expect_quantised(answer, x.new_tensor([140.1, -150.2, 17000.6, 3e4]), 0.5, 2e4)  # Too many levels for an int16.
    roughly = partial(_expect_quantised, answer, x.new_tensor([0.149, 0.151]), 0.3, 0.6)
    with only_here(PRECISION_LOST, roughly):
        _expect_quantised(answer, x.new_tensor([0.15 - 1e-11, 0.15 + 1e-11]), 0.3, 0.6)


@quantise.case("`limit / step` may be a little below or above a whole number")
def inexact_limit(answer: Answer, draw: Draw) -> None:
    x = torch.tensor([3.0, -3.0, 0.28], device=draw.device)
    _expect_quantised(answer, x, 0.1, 0.3)
    _expect_quantised(answer, x, 0.3, 2.1)


@quantise.case("very large values get the last level")
def far_out(answer: Answer, draw: Draw) -> None:
    _expect_quantised(answer, torch.tensor([1e9, -1e9, 3e38, -3e38], device=draw.device), 0.5, 1.0)


@quantise.case("the gradient passes at the limit itself, and not just beyond it")
def at_the_limit(answer: Answer, draw: Draw) -> None:
    limit = 2.0 * draw.integer(1, 4)
    x = torch.tensor([limit, -limit, limit + 0.25, -limit - 0.25, limit - 0.25, 0], device=draw.device)
    _expect_quantised(answer, x, 2.0, limit)
    _expect_quantised(answer, x[4], 2.0, limit)
    for dtype, (step, limit) in product([torch.float32, torch.float64], [(0.1, 0.3), (0.7, 4.9)]):
        border = torch.tensor([limit, -limit], dtype=dtype, device=draw.device_for(dtype))
        roughly = partial(_expect_quantised, answer, torch.cat([0.999 * border, 1.001 * border]), step, limit)
        with only_here(RANGE_ROUNDED, roughly):
            _expect_quantised(answer, torch.cat([border, border.nextafter(2 * border)]), step, limit)


@quantise.case("one byte is kept for each value, and the backward pass frees it")
def keeps_a_mask(answer: Answer, draw: Draw) -> None:
    too_much = TOO_MUCH_SAVED.because(
        "`clamp` saves its whole input, and a mask in float32 is just as large. Keep one mask, as bools."
    )
    for dtype, limit in [(torch.float32, 1.0), (torch.float64, 50.0)]:  # With the second, every value is in range.
        x = draw.normal(*draw.sizes(2, 12, 20), dtype=dtype).requires_grad_()
        _expect_frugal(lambda x, limit=limit: answer(x, 0.25, limit), [x], x.numel(), too_much)


@quantise.case("each call has its own backward pass")
def quantise_twice(answer: Answer, draw: Draw) -> None:
    x = draw.uniform(4, low=0.3, high=0.9)
    _expect_calls_apart(lambda x: answer(x, 0.25, 1.0), x, x + 2)


@quantise.case(SWEEP)
def any_levels(answer: Answer, draw: Draw) -> None:
    for step, most in product([0.001, 0.1, 1 / 3, 1.0, 7.0], [1, 2, 3, 128, 50_000]):
        dtype, limit = torch.float64 if flip(draw) else torch.float32, most * step
        near = _levels(draw, step, 300 if most == 128 else 7, most=min(most + 1, 150), dtype=dtype)
        edges = near.new_tensor([0, limit, limit - 0.7 * step, limit + 0.7 * step, torch.finfo(dtype).max])
        edges = torch.cat([edges, edges[1:2].nextafter(edges[0]), edges[1:2].nextafter(edges[-1])])
        _expect_quantised(answer, torch.cat([near, edges, -edges]), step, limit)
    for value, shape in product([-2.0, 0.3, 2.0], [(), (1, 1)]):
        _expect_quantised(answer, torch.full(shape, value, device=draw.device), 0.5, 1.0)

"""A softmax, a sum and a norm that stay accurate for 16-bit inputs."""

import math
from functools import partial

import torch
from torch import Tensor

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_follows_device,
    expect_gradient,
    expect_type,
    expect_unchanged,
    fail,
    matches,
    new_exercise,
)
from autograder.checking.mistakes import GRAPH_CUT, WRONG_DTYPE
from autograder.lessons.mistakes import DTYPES_DO_NOT_MATCH, NAN_GRADIENT, SHAPES_DO_NOT_BROADCAST, SQUEEZED_TOO_MUCH
from autograder.lessons.precision.mistakes import MASK_ERROR, ROUNDED_TOO_EARLY

OVERFLOWS = Mistake(
    "float16-overflows",
    "Your result is right in float32, but not for large values in float16.",
    "float16 ends at 65504, so the square of 256 is already infinite. Convert to float32 before that step.",
)
UNDERFLOWS = Mistake(
    "float16-underflows",
    "Your result is right in float32, but not for very small values in float16.",
    "In float16, both 1e-8 and the square of 0.0001 are 0. Square, and add the epsilon, in float32.",
)

pool_tokens = new_exercise(
    "pool_tokens",
    errors={
        **MASK_ERROR,
        DTYPES_DO_NOT_MATCH.because("A matrix product needs one dtype. Convert both `scores` and `x` to float32."): (
            "expected scalar type|to have the same dtype|must have the same dtype"
        ),
        SHAPES_DO_NOT_BROADCAST: "must match the size",
    },
    hints=[
        "Convert `x` and `scores` to float32 at the start, and convert only the final result back.",
        "Fill the scores of the padding with minus infinity before the softmax. The padding is where `real` is False.",
        "The weights need an axis of size 1 for the width. Keep the axis of the mean with `keepdim=True`.",
    ],
)

# What a right answer in float32 may be off by. The results are about 1.
_NOISE = 5e-5


def _by_rows(x: Tensor, scores: Tensor, real: Tensor) -> Tensor:
    rows = []
    for vectors, marks, kept in zip(x.cpu().double(), scores.cpu().double(), real.cpu(), strict=True):
        shares = (marks[kept] - marks[kept].max()).exp()
        p = shares @ vectors[kept] / shares.sum()
        rows.append(p / math.sqrt(p @ p / len(p) + 1e-8))
    return torch.stack(rows)


def _inputs(draw: Draw, batch: int, length: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row has two real tokens or more, and padding, in any place."""
    rows = [
        draw.shuffled([True, True, False, *(draw.integer(0, 3) > 0 for _ in range(length - 3))]) for _ in range(batch)
    ]
    real = draw.laid_out(torch.tensor(rows, device=draw.device))
    return draw.normal(batch, length, width), draw.normal(batch, length), real


def _call(answer: Answer, x: Tensor, scores: Tensor, real: Tensor) -> Tensor:
    with expect_unchanged(x=x, scores=scores, real=real):
        return expect_type(answer(x, scores, real), Tensor)


def _expect_pooled(
    answer: Answer, x: Tensor, scores: Tensor, real: Tensor, dtype: torch.dtype, far_off: Mistake | None = None
) -> None:
    """The same values go in as float32 first. So if `dtype` then fails, it must be the cause."""
    x, scores = x.to(dtype), scores.to(dtype)
    in_float32 = _call(answer, x.float(), scores.float(), real)
    exact = _by_rows(x, scores, real).float().to(x.device)
    is_squeezed = in_float32.dim() < 2 and matches(in_float32.flatten(), exact.flatten(), 10 * _NOISE)
    expect_close(
        in_float32, exact, tolerance=10 * _NOISE, mistakes={SQUEEZED_TOO_MUCH: in_float32} if is_squeezed else {}
    )
    if dtype == torch.float32:
        return
    result, right = _call(answer, x, scores, real), in_float32.detach().cpu().double()
    expect(result.shape == right.shape, f"In {dtype} the result has the shape {tuple(result.shape)}.")
    yours = result.detach().cpu().double()
    half_a_gap = torch.finfo(dtype).eps / 2 * 2 ** right.abs().log2().floor()
    error = (yours - right).abs().nan_to_num(nan=math.inf)
    if (error > half_a_gap + _NOISE).any():
        row, column = divmod(int((error - half_a_gap).argmax()), right.shape[1])
        fail(
            f"In {dtype} the result is {yours[row, column]:.5g} at [{row}, {column}]. In float32 it is "
            f"{right[row, column]:.5g}, which rounds to {right[row, column].to(dtype).item():.5g}.",
            far_off if error.max() > 0.1 else ROUNDED_TOO_EARLY,
        )
    advice = WRONG_DTYPE.because("Convert the result back to the dtype that `x` had when the function started.")
    expect(result.dtype == dtype, f"`x` is {dtype}, but the result is {result.dtype}.", advice)


def _expect_finite_gradients(answer: Answer, x: Tensor, scores: Tensor, real: Tensor, given: str) -> None:
    leaves = [one.detach().requires_grad_() for one in (x, scores)]
    result = expect_type(answer(leaves[0].clone(), leaves[1].clone(), real), Tensor)
    found = torch.autograd.grad(result.sum(), leaves, allow_unused=True) if result.requires_grad else [None, None]
    for name, gradient in zip(("x", "scores"), found, strict=True):
        if gradient is None:
            fail(f"{given}, `{name}` gets no gradient.", GRAPH_CUT)
        # Other cases name a result that is itself wrong.
        if matches(result, _by_rows(x, scores, real).to(x)):
            expect(gradient.isfinite().all(), f"{given}, the gradient of `{name}` is not finite.", NAN_GRADIENT)


@pool_tokens.case("the real tokens are weighted, summed and normalised")
def formula(answer: Answer, draw: Draw) -> None:
    _expect_pooled(answer, *_inputs(draw, draw.batch(2, 3), draw.size(5, 6), 4), torch.float32)


@pool_tokens.case("large values do not overflow float16")
def large_values(answer: Answer, draw: Draw) -> None:
    x, scores, real = _inputs(draw, 2, 5, 4)
    _expect_pooled(answer, (x * 20000).clamp(-60000, 60000), scores, real, torch.float16, OVERFLOWS)


@pool_tokens.case("the epsilon counts for very small values and for zeros, in float16 too")
def small_values(answer: Answer, draw: Draw) -> None:
    x, scores, real = _inputs(draw, 3, 5, 4)
    x[1] = 0
    _expect_pooled(answer, x * 2e-4, scores, real, torch.float16, UNDERFLOWS)


@pool_tokens.case("padding has no weight, whatever the scores are")
def extreme_scores(answer: Answer, draw: Draw) -> None:
    x, scores, real = _inputs(draw, 3, 5, 4)
    level = torch.tensor([[-60000.0], [60000.0], [0.0]], device=draw.device)
    x, scores = x.masked_fill(~real[:, :, None], 60000), (scores + level).masked_fill(~real, 60000)
    _expect_pooled(answer, x, scores, real, torch.float16)


@pool_tokens.case("any size may be 1, and a row may have no padding or only one token")
def sizes(answer: Answer, draw: Draw) -> None:
    for batch, length, width in [(1, 3, 2), (2, 1, 3), (3, 2, 1), (3, 3, 3)]:
        real = torch.ones(batch, length, dtype=torch.bool, device=draw.device)
        real[1:2, :-1] = False
        x = draw.uniform(batch, length, width, low=500, high=2000)
        _expect_pooled(answer, x, draw.normal(batch, length), real, torch.float16, OVERFLOWS)


@pool_tokens.case("each row may have its own range of values, in every dtype")
def mixed_rows(answer: Answer, draw: Draw) -> None:
    x, scores, real = _inputs(draw, 6, 5, 4)
    real[:5, :3] = True
    x[0] *= 2e-4
    x[0, 4], real[0, 4] = 60000, False  # The least weight for this padding would show.
    x[1], scores[1] = x[1].sign() * 60000, scores[1] + 200
    scores[2, :3] = scores.new_tensor([60000, 30000, -60000])
    x[3, 0], scores[3, 1] = 0, 0  # Zeros do not mark padding.
    x[4, 1:], scores[4] = x[4, 1:].sign() * 60000, -12  # A tiny weight that counts.
    scores[4, 0] = 0
    scores[5] = (scores[5] - 200).masked_fill(~real[5], -60000)
    for dtype in (torch.bfloat16, torch.float16):
        _expect_pooled(answer, x, scores, real, dtype)


@pool_tokens.case("the result is rounded only once, at the end")
def accuracy(answer: Answer, draw: Draw) -> None:
    for dtype in (torch.bfloat16, torch.float16):
        _expect_pooled(answer, *_inputs(draw, 6, 20, 32), dtype)
    x, scores, real = _inputs(draw, 2, 5, 32)
    _expect_pooled(answer, x, scores + 100, real, torch.float32)  # All the digits of float32 count.
    x, scores, _ = _inputs(draw, 1, 300, 4)
    _expect_pooled(answer, x + 1, scores, torch.ones_like(scores, dtype=torch.bool), torch.bfloat16)


@pool_tokens.case("gradients flow back to `x` and `scores`")
def gradients(answer: Answer, draw: Draw) -> None:
    x, scores, real = _inputs(draw, 1, 4, 3)
    _expect_pooled(answer, x, scores, real, torch.float32)
    expect_gradient(lambda one: answer(one, scores, real), partial(_by_rows, scores=scores, real=real), x, "`x`")
    expect_gradient(lambda one: answer(x, one, real), partial(_by_rows, x, real=real), scores, "`scores`")
    _expect_finite_gradients(answer, x.bfloat16(), scores.bfloat16(), real, "In bfloat16")
    high = scores.masked_fill(~real, 60000)
    _expect_finite_gradients(answer, x.half(), high.half(), real, "In float16, with scores of 60000 in the padding")
    small, apart = torch.cat([0 * x, 1e-4 * x]), 200.0 * scores.argsort().repeat(2, 1)
    _expect_finite_gradients(answer, small, apart, real.repeat(2, 1), "With zeros, tiny values and scores far apart")


@pool_tokens.case("it works on the device of its inputs")
def any_device(answer: Answer, draw: Draw) -> None:
    inputs = _inputs(draw, 2, 4, 3)
    expect_follows_device(lambda device: answer(*(one.to(device) for one in inputs)))

"""A module whose table follows it to any device and dtype."""

import math

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_follows_device,
    expect_type,
    expect_unchanged,
    fail,
    new_exercise,
)
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import GRAPH_CUT, WRONG_DTYPE
from autograder.lessons.mistakes import EXTRA_AXIS, SHAPES_DO_NOT_BROADCAST
from autograder.lessons.precision.mistakes import MASK_ERROR, ROUNDED_TOO_EARLY

LEFT_BEHIND = Mistake(
    "attribute-left-behind",
    "`slopes` does not follow the module through `.to(...)`.",
    "`.to` reaches only parameters and buffers. A tensor in a plain attribute stays as it was made.",
)
TABLE_IS_PARAMETER = Mistake(
    "table-is-parameter",
    "The module has a parameter.",
    "A parameter is saved and given to the optimizer, even a frozen one. A fixed table belongs in a buffer.",
)
TABLE_IS_SAVED = Mistake(
    "table-is-saved",
    "The module's `state_dict()` is not empty.",
    "A buffer is saved unless you register it with `persistent=False`.",
)
OTHER_SLOPES = Mistake(
    "other-slopes",
    "The slopes are not 1/2, 1/4, 1/8 and so on.",
    "The first head has 1/2, and each next one has half of that. `torch.arange(heads)` starts at 0.",
)
POSITIONS_ROUNDED = Mistake(
    "positions-rounded",
    "In bfloat16 your result is right up to position 256, and wrong after it.",
    "Above 256, bfloat16 gives neighbours the same position. Count and subtract positions as integers. That goes for "
    "a buffer too: `.to` converts one that holds floats.",
)
MASK_IS_FINITE = Mistake(
    "mask-is-finite",
    "The later tokens get a very low number, and not minus infinity.",
    "Use `-math.inf`. It fits in both 16-bit dtypes, and no real score can be lower.",
)
MASK_IS_NAN = Mistake(
    "mask-makes-nan",
    "Your result holds NaN.",
    "0 times infinity is NaN, so you cannot multiply minus infinity by a mask, or by a slope that was rounded to 0. "
    "Use `masked_fill` or `torch.where`.",
)
MASK_FROM_VALUES = Mistake(
    "hidden-by-value",
    "A place that should be visible gets minus infinity for some values of the scores.",
    "A score or a result may be 0, or very low. Make the mask from the positions alone.",
)
ONLY_SHORT = Mistake(
    "right-only-when-short",
    "Your result is right for a short input, but not for a long one.",
    "The distance goes up to 299. Do not cap it, and do not keep it in 8 bits.",
)
_PROMOTED = WRONG_DTYPE.because(
    "One float32 tensor turns the result into float32. Integers do not. Convert with `.to(scores.dtype)`, and keep "
    "no tensor from an earlier call unless it is a buffer."
)

distance_bias = new_exercise(
    "DistanceBias",
    errors={
        **MASK_ERROR,
        SHAPES_DO_NOT_BROADCAST.because(
            "The slopes belong on the axis of the heads, so they need the shape (heads, 1, 1). A table of distances "
            "must fit the length of this call, which may be up to 300."
        ): "must match the (size|existing size)",
    },
    hints=[
        "`register_buffer` has an option that keeps a buffer out of the `state_dict()`.",
        "In `forward`, make the positions with `torch.arange` on the device of `scores`. A column of them minus a "
        "row of them gives every `i - j`.",
        "Give the slopes the shape (heads, 1, 1). A 16-bit tensor times an integer tensor stays in 16 bits. The places "
        "to fill are those with a negative distance.",
    ],
)


def _built(answer: Answer, heads: int, draw: Draw) -> nn.Module:
    module = expect_type(answer(heads), nn.Module, "`DistanceBias(heads)`")
    expect(hasattr(module, "slopes"), "The module has no attribute `slopes`.")
    slopes, right = (
        expect_type(module.slopes, Tensor, "`slopes`"),
        torch.tensor([2.0 ** -(1 + h) for h in range(heads)]),
    )
    mistakes = {}
    if slopes.numel() == heads and not torch.allclose(slopes.cpu().float().flatten(), right, 1e-4, 0):
        with otherwise(OTHER_SLOPES):  # Exactly, because the last slopes are below any tolerance.
            expect_close(slopes.detach().cpu().float().flatten(), right, "`slopes`", tolerance=0)
    elif slopes.numel() == heads and slopes.dim() > 1:
        mistakes[EXTRA_AXIS.because("`slopes` has the shape (heads,). Add the other axes in `forward`.")] = slopes.cpu()
    expect_close(slopes.cpu(), right, "`slopes`", mistakes=mistakes)
    _expect_no_state(module)
    return draw.module(module)


def _expect_no_state(module: nn.Module) -> None:
    for name, _ in module.named_parameters():
        fail(f"`{name}` is an `nn.Parameter`.", TABLE_IS_PARAMETER)
    expect(not module.state_dict(), f"It has the keys {list(module.state_dict())}.", TABLE_IS_SAVED)


def _convert(module: nn.Module, target: torch.dtype | torch.device) -> None:
    slopes = expect_type(module.to(target).slopes, Tensor, "`slopes`")
    evidence = f"After `module.to({target})`, it is {slopes.dtype} on {slopes.device}."
    expect(target in (slopes.dtype, slopes.device), evidence, LEFT_BEHIND)


def _penalties(heads: int, length: int) -> Tensor:
    """What is taken from each score, in float64. Each diagonal has one value."""
    steps = torch.ones(length, length, dtype=torch.float64).tril(-1).cumsum(dim=0)
    return torch.stack([steps / 2 ** (1 + head) for head in range(heads)])


def _expect_result(module: nn.Module, scores: Tensor, if_hidden: Mistake | None = None) -> None:
    heads, length = scores.shape[1:3]
    later, penalties = torch.ones(length, length, dtype=torch.bool).triu(1), _penalties(heads, length)
    right = (scores.cpu().double() - penalties).masked_fill(later, -math.inf)
    # A few roundings of each of the two terms are allowed.
    allowed = 2 * torch.finfo(scores.dtype).eps * (scores.cpu().double().abs() + penalties) + 1e-5
    with expect_unchanged(scores=scores):
        result = expect_type(module(scores), Tensor)
    if result.shape != scores.shape:
        expect_close(result, scores)
    yours = result.detach().cpu().double()
    wrong = ~((yours == right) | ((yours - right).abs() <= allowed))
    if wrong.any():
        place, mistake = wrong.nonzero()[0].tolist(), None
        if yours.isnan().any():
            mistake = MASK_IS_NAN
        elif not (wrong & ~later).any() and yours[wrong].max() < -999:
            mistake = MASK_IS_FINITE
        elif scores.dtype == torch.bfloat16 and not wrong[:, :, :257, :257].any():
            mistake = POSITIONS_ROUNDED
        elif yours[wrong].isneginf().all() and if_hidden:
            mistake = if_hidden
        elif scores.dtype != torch.float32 and (yours - right)[wrong].abs().max() < 10:  # float32 has passed.
            mistake = ROUNDED_TOO_EARLY.because("Subtract the positions as integers, before you use the slopes.")
        elif length < 20:
            expect_close(result.float(), right.to(scores))
        evidence = f"With a length of {length} in {scores.dtype}, the result is {yours[tuple(place)]:.4g} at {place}"
        fail(f"{evidence}; it should be {right[tuple(place)]:.4g}.", mistake)
    expect(result.dtype == scores.dtype, f"`scores` is {scores.dtype}, but the result is {result.dtype}.", _PROMOTED)
    _expect_no_state(module)


def _scores(draw: Draw, batch: int, heads: int, length: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return draw.normal(batch, heads, length, length, dtype=dtype)


@distance_bias.case("each head lowers the scores by its slope times the distance, and hides the later tokens")
def values(answer: Answer, draw: Draw) -> None:
    _expect_result(_built(answer, 3, draw), _scores(draw, 2, 3, draw.size(4, 6)))


@distance_bias.case("any number of heads works, and each call may have another length")
def sizes(answer: Answer, draw: Draw) -> None:
    for heads in (1, draw.size(9, 12), 32):
        module = _built(answer, heads, draw)
        for batch, length in [(2, 3), (1, 1), (1, draw.size(5, 8)), (1, 3)] if heads < 32 else [(1, 2)]:
            _expect_result(module, _scores(draw, batch, heads, length))


@distance_bias.case("the scores may be 0, very large or very low")
def any_scores(answer: Answer, draw: Draw) -> None:
    module, scores = _built(answer, 2, draw).eval(), _scores(draw, 1, 2, 4)
    _expect_result(module, scores)
    cancelling = _penalties(2, 4)[None].float().to(scores)
    for dtype, largest in [(torch.float32, 1e30), (torch.float16, 60000), (torch.bfloat16, 1e30)]:
        _convert(module, dtype)
        edges = torch.cat([0 * scores, cancelling, largest * scores.sign(), -largest * scores.sign()])
        _expect_result(module, edges.to(dtype), if_hidden=MASK_FROM_VALUES)


@distance_bias.case("the module follows `.to(dtype)`, also between calls")
def dtypes(answer: Answer, draw: Draw) -> None:
    module, length = _built(answer, 2, draw), draw.size(4, 6)
    many = _built(answer, 32, draw)  # In float16 its last slopes are 0.
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float32):
        _convert(module, dtype)
        _expect_result(module, _scores(draw, 3, 2, length, dtype))
        length += 1  # An answer that keeps a table must use the old one, and then make a new one.
        _expect_result(module, _scores(draw, 1, 2, length, dtype))
        if dtype != torch.float32:
            _convert(many, dtype)
            _expect_result(many, _scores(draw, 1, 32, 2, dtype))


@distance_bias.case("a length of 300 is right, in bfloat16 too")
def long_rows(answer: Answer, draw: Draw) -> None:
    module = _built(answer, 1, draw)
    _expect_result(module, _scores(draw, 1, 1, 5))
    with otherwise(ONLY_SHORT):
        _expect_result(module, scores := _scores(draw, 1, 1, 300))
    for one, length in [(module, 300), (_built(answer, 1, draw), 260)]:
        _convert(one, torch.bfloat16)
        _expect_result(one, scores[..., :length, :length].bfloat16())


@distance_bias.case("gradients flow back to the scores")
def gradients(answer: Answer, draw: Draw) -> None:
    module = _built(answer, 2, draw)
    for dtype in (torch.float32, torch.bfloat16):
        _convert(module, dtype)
        scores = _scores(draw, 3, 2, 4, dtype).requires_grad_()
        result = expect_type(module(scores.clone()), Tensor)
        expect(result.requires_grad, f"In {dtype}, `scores` requires a gradient, but the result does not.", GRAPH_CUT)
        if result.shape == scores.shape:
            weights = draw.normal(*scores.shape, dtype=dtype).tril()  # The hidden places do not count.
            (found,) = torch.autograd.grad((result.tril() * weights).sum(), scores)
            expect_close(found, weights, "the gradient of `scores`")


@distance_bias.case("the module follows `.to(device)`, also between calls")
def devices(answer: Answer, draw: Draw) -> None:
    module, scores = _built(answer, 2, draw), _scores(draw, 3, 2, 4)
    module(scores.clone())

    def call(device: torch.device) -> object:
        _convert(module, device)
        return [module(one.to(device)) for one in (scores, _scores(draw, 1, 2, 5))]

    expect_follows_device(call)

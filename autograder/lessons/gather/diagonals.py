"""The diagonal of one matrix, and of each matrix in a stack."""

from contextlib import suppress

import torch
from torch import Tensor

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    calls_to,
    expect,
    expect_follows_device,
    expect_type,
    matches,
    new_exercise,
)
from autograder.lessons.gather.mistakes import INDEX_ERRORS, NOT_EXPANDED, ONLY_FLOAT32
from autograder.lessons.gather.picking import (
    Probes,
    Signatures,
    call,
    expect_backward,
    expect_picked,
    probing,
    right_alone,
    right_for_float32,
)
from autograder.lessons.mistakes import RIGHT_ONLY_IF_CONTIGUOUS

ONE_LINE = Mistake(
    "one-row-or-column",
    "You read along the first row or the first column, not along the diagonal.",
    "The index changes only the position along `dim`. To move along the other axis too, the index must be "
    "long in that other axis: a column for the last `dim`, or a row for the one before it. If you "
    "flattened the matrix, look at the step between your positions.",
)
FLAT_STEP = Mistake(
    "flat-step-from-height",
    "You read the flattened matrix in steps of H + 1.",
    "That works only for a square. The next cell of the diagonal is one row and one column further, and a "
    "row holds W values.",
)
NO_GATHER = Mistake(
    "no-gather",
    "Your result does not come from `gather`.",
    "Other ways to read a diagonal are fine in your own code. This exercise is practice in building an index.",
)
CUT_SHORT = Mistake(
    "diagonal-cut-short",
    "Your values are right, but the end of the diagonal is missing.",
    "The diagonal has min(H, W) values. No other size counts, and `torch.arange(n)` already stops at n - 1.",
)
TOO_LONG = Mistake(
    "diagonal-too-long",
    "Your result goes on after the end of the diagonal.",
    "The diagonal ends when the rows or the columns end, so it has min(H, W) values.",
)
CHANNELS_MIXED = Mistake(
    "right-only-for-one-channel",
    "Your code is right for each channel alone, but not for several together.",
    "Every channel needs the same positions, in its own matrix. Print your index for two channels. In a flattened "
    "`a`, each channel starts H * W values after the one before.",
)

diagonal_2d = new_exercise(
    "diagonal_2d",
    errors=INDEX_ERRORS,
    hints=[
        "Row `i` needs one value, from column `i`. How many rows have a cell on the diagonal?",
        "To choose one column in each row, use `dim=1` and an index of shape (n, 1).",
        "`torch.arange` makes the numbers; give it the device of `a`. Add an axis before the call and remove "
        "that same axis after it.",
    ],
)
diagonal_3d = new_exercise(
    "diagonal_3d",
    errors=INDEX_ERRORS,
    hints=[
        "Start from the shape of the index. With `dim=2` and n = min(H, W), it is (C, n, 1).",
        "Every channel uses the same column of numbers, 0 to n - 1. `gather` will not repeat it for you.",
        "Give the numbers the shape (1, n, 1), `expand` the first axis to C, and remove only the last axis "
        "from the result.",
    ],
)


def _diagonal(a: Tensor) -> Tensor:
    return a.diagonal(dim1=-2, dim2=-1)


def _signatures(a: Tensor) -> Signatures:
    n = min(a.shape[-2:])
    signatures = {
        ONE_LINE: lambda: [a[..., 0, :n], a[..., :n, 0]],
        FLAT_STEP: lambda: [a.flatten(-2)[..., :: a.shape[-2] + 1][..., :n]],
    }
    if a.dim() == 3:
        signatures[NOT_EXPANDED] = lambda: [_diagonal(a[0]), _diagonal(a[0]).expand(len(a), n)]
    return signatures


def _sides(draw: Draw) -> tuple[int, int]:
    """At least 2 apart. If W is H + 1, flat steps of H + 1 look like a walk down the first column."""
    return draw.integer(3, 4), draw.integer(6, 7)


def _expect_diagonal(answer: Answer, a: Tensor, given: str = "", diagnose: bool = True) -> None:
    result, right = call(answer, a=a), _diagonal(a)
    probes: Probes = {
        CUT_SHORT: lambda: 0 < result.shape[-1] < right.shape[-1] and matches(result, right[..., : result.shape[-1]]),
        TOO_LONG: lambda: result.shape[-1] > right.shape[-1] and matches(result[..., : right.shape[-1]], right),
        RIGHT_ONLY_IF_CONTIGUOUS: lambda: matches(answer(a.contiguous()), right, tolerance=0),
        ONLY_FLOAT32: lambda: right_for_float32(answer, _diagonal, a),
        CHANNELS_MIXED: lambda: a.dim() == 3 and right_alone(answer, right, a),
    }
    given = given or f"`a` has shape {tuple(a.shape)}."
    with probing(probes):
        # The values are copied, not computed, so they are exact.
        expect_picked(result, right, _signatures(a) if diagnose else None, given=given, tolerance=0)


def _expect_dtypes(answer: Answer, draw: Draw, shape: list[int]) -> None:
    whole = draw.distinct(*shape, dtype=torch.int64) - 10
    # Thirds and huge whole numbers do not survive a detour through another dtype.
    thirds = draw.distinct(*shape, dtype=torch.float64) + 1 / 3
    others = [whole.to(torch.uint8), whole % 2 == 0, whole.half()] if len(shape) == 3 else []
    for a in [whole, whole + 2**60 + 11, *others, thirds]:
        _expect_diagonal(answer, a, f"`a` has dtype {a.dtype}.", diagnose=False)


def _gathers(result: Tensor) -> list[torch.autograd.graph.Node]:
    waiting, seen = [result.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node for node in seen if node.name().startswith("GatherBackward")]


def _had_no_choice(gather: torch.autograd.graph.Node, a: Tensor) -> bool:
    """Whether this `gather` read from a tensor that held nothing but the diagonal."""
    with suppress(AttributeError, RuntimeError):  # The graph no longer has that tensor as it was.
        return bool(torch.isin(gather._saved_self.detach(), _diagonal(a.detach())).all())  # type: ignore[attr-defined]
    return False


def _expect_gather(answer: Answer, a: Tensor) -> None:
    with calls_to("gather", "take_along_dim") as calls:
        result = answer(a.requires_grad_().clone())
    result = expect_type(result, Tensor)
    expect(calls, "Your code did not call `gather`.", NO_GATHER)
    if result.requires_grad:  # Otherwise there is no graph to say where the values came from.
        gathers = _gathers(result)
        expect(gathers, "Your code called `gather`, but the values that it returns took another way.", NO_GATHER)
        too_late = all(_had_no_choice(gather, a) for gather in gathers)
        expect(not too_late, "Your code had picked out the diagonal before it called `gather`.", NO_GATHER)


@diagonal_2d.case("it reads the diagonal of a square matrix")
def square(answer: Answer, draw: Draw) -> None:
    size = draw.integer(3, 5)
    _expect_diagonal(answer, draw.distinct(size, size))


@diagonal_2d.case("the matrix may be wide or tall")
def rectangles(answer: Answer, draw: Draw) -> None:
    short, long = _sides(draw)
    _expect_diagonal(answer, draw.distinct(short, long))
    _expect_diagonal(answer, draw.distinct(long, short))
    _expect_diagonal(answer, draw.distinct(17, 20))  # More cells than one byte can count.


@diagonal_2d.case("a single row or column gives shape (1,)")
def single_line(answer: Answer, draw: Draw) -> None:
    size = draw.integer(2, 5)
    for shape in [(size, size), (1, size), (size, 1), (1, 1)]:
        _expect_diagonal(answer, draw.distinct(*shape), diagnose=False)


@diagonal_2d.case("the dtype is kept, with its exact values")
def matrix_keeps_dtype(answer: Answer, draw: Draw) -> None:
    _expect_dtypes(answer, draw, draw.sizes(2, high=4))


@diagonal_2d.case("the values come from gather")
def matrix_is_gathered(answer: Answer, draw: Draw) -> None:
    _expect_gather(answer, draw.distinct(*draw.sizes(2)))


@diagonal_2d.case("it works on the device of a")
def matrix_on_any_device(answer: Answer, draw: Draw) -> None:
    a = draw.distinct(*draw.sizes(2))
    expect_follows_device(lambda device: answer(a.to(device)))


@diagonal_3d.case("it reads the diagonal of every channel")
def every_channel(answer: Answer, draw: Draw) -> None:
    channels, size = draw.sizes(2, high=5)
    _expect_diagonal(answer, draw.distinct(channels, size, size))


@diagonal_3d.case("the channels may be wide or tall")
def rectangular_channels(answer: Answer, draw: Draw) -> None:
    short, long = _sides(draw)
    for shape in [(2, short, long), (2, long, short), (long, 2, short + 1), (short, long, 2), (2, 20, 17)]:
        _expect_diagonal(answer, draw.distinct(*shape))


@diagonal_3d.case("any size may be 1")
def sizes_of_one(answer: Answer, draw: Draw) -> None:
    c, h, w = draw.sizes(3)
    for shape in [(c, h, w), (1, h, w), (c, 1, w), (c, h, 1), (1, 1, 1)]:
        _expect_diagonal(answer, draw.distinct(*shape), diagnose=False)


@diagonal_3d.case("any dtype is kept, with its exact values")
def any_dtype(answer: Answer, draw: Draw) -> None:
    shape = draw.sizes(3, high=4)
    _expect_dtypes(answer, draw, shape)

    thirds = draw.distinct(*shape, dtype=torch.float64) + 1 / 3
    a = torch.complex(thirds, -thirds).cpu()  # Not every device has complex numbers.
    result = expect_type(answer(a.clone()), Tensor)
    expect(result.dtype == a.dtype, f"`a` has dtype {a.dtype}, but the result has {result.dtype}.", ONLY_FLOAT32)
    pairs = torch.view_as_real(result.resolve_conj()), torch.view_as_real(_diagonal(a))
    expect_picked(*pairs, given="`a` is complex; the last axis here holds the two parts.", tolerance=0)


@diagonal_3d.case("any memory layout works")
def any_layout(answer: Answer, draw: Draw) -> None:
    c, h, w = draw.sizes(3, high=5)
    layouts = {
        "transposed": draw.distinct(c, w, h).transpose(1, 2),
        "permuted from (H, W, C)": draw.distinct(h, w, c).permute(2, 0, 1),
        "a slice of a larger tensor": draw.distinct(c + 1, h + 1, 2 * w + 1)[1:, 1:, 1::2],
        "expanded from one channel": draw.distinct(1, h, w).expand(c, h, w),
    }
    for layout, a in layouts.items():
        _expect_diagonal(answer, a, f"`a` is {layout}.", diagnose=False)


@diagonal_3d.case("the gradient flows back to the diagonal")
def diagonal_gradient(answer: Answer, draw: Draw) -> None:
    expect_backward(answer, _diagonal, draw.normal(*draw.sizes(3, high=4)), "`a`")


@diagonal_3d.case("the values come from gather")
def stack_is_gathered(answer: Answer, draw: Draw) -> None:
    _expect_gather(answer, draw.distinct(*draw.sizes(3)))


@diagonal_3d.case("it works on the device of a")
def stack_on_any_device(answer: Answer, draw: Draw) -> None:
    a = draw.distinct(*draw.sizes(3))
    expect_follows_device(lambda device: answer(a.to(device)))

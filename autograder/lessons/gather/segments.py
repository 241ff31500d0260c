"""The mean of each group of rows."""

import torch
from torch import Tensor

from autograder.checking import Answer, Draw, Mistake, expect_follows_device, matches, new_exercise
from autograder.lessons import mistakes as shared
from autograder.lessons.gather.mistakes import (
    NOT_EXPANDED,
    ONLY_POSITIVE,
    ONLY_UNPADDED,
    PADDING_COUNTED,
    RESULT_DROPPED,
    errors_with_padding,
)
from autograder.lessons.gather.picking import (
    Probes,
    Signatures,
    call_on_used_memory,
    expect_backward,
    expect_picked,
    is_multiple,
    probing,
    right_if_positive,
)

PADDING = -1

ZERO_IN_MEAN = Mistake(
    "zero-in-the-mean",
    "Each mean counts one extra row of zeros.",
    "By default `scatter_reduce` treats what the destination holds as one more member of the group. "
    "`include_self=False` leaves it out.",
)
SUM_NOT_MEAN = shared.SUM_NOT_MEAN.because("Divide each sum by the number of rows in that group.")
GROUP_ZERO_DROPPED = Mistake(
    "group-zero-dropped",
    "Group 0 gets zeros, although it has rows.",
    "0 is a valid group. Only the rows marked -1 are padding.",
)
EMPTY_IS_NAN = Mistake(
    "empty-is-nan",
    "An empty group gives NaN.",
    "Its sum and its count are both 0, and 0 / 0 is NaN. Do not let a count of 0 reach the division.",
)
COUNT_NOT_USED = Mistake(
    "count-not-used",
    "Your result does not have one row for each of the `count` groups.",
    "`segments` does not show how many groups there are, because some may be empty. A spare row for the padding "
    "must go again.",
)
EMPTY_MISHANDLED = Mistake(
    "right-only-without-empty-groups",
    "Your code is right only if every group has a row.",
    "An empty group keeps its place in the result, and gets zeros. `unique` leaves it out, so the later ones move up.",
)
WRONG_DIVISOR = Mistake(
    "wrong-divisor",
    "Each group's sum is right, but it is not divided by that group's number of rows.",
    "Groups differ in size, so count the rows of each. An epsilon changes every count; `clamp(min=1)` changes only "
    "those that are 0.",
)
SORTED_ASSUMED = Mistake(
    "groups-assumed-sorted",
    "Your code is right only if the rows are sorted by group.",
    "`split` and `unique_consecutive` need the rows of a group side by side. Send each row to the group that its "
    "own number gives.",
)

segment_mean = new_exercise(
    "segment_mean",
    errors=errors_with_padding(PADDING),
    hints=[
        "Deal with the padding first: a boolean mask can select the real rows of `values` and of `segments`.",
        "The destination is zeros of shape (count, D). The index needs the same shape as the rows that you send.",
        "`scatter_reduce` along axis 0 can take the mean. Should the zeros that you start from be part of it?",
    ],
)


def _means(values: Tensor, ids: list[int], count: int, extra: int = 0) -> Tensor:
    """A weighted sum of rows for each segment. `extra` is added to each segment's number of rows."""
    weights = [[1 / (ids.count(id_) + extra) if id_ == segment else 0.0 for id_ in ids] for segment in range(count)]
    return (values.new_tensor(weights).unsqueeze(2) * values).sum(1)


def _signatures(values: Tensor, ids: list[int], count: int) -> Signatures:
    right = _means(values, ids, count)
    sizes = values.new_tensor([[ids.count(segment)] for segment in range(count)])
    real = values.new_tensor([[id_ != PADDING] for id_ in ids])
    moved = [[end if id_ == PADDING else id_ for id_ in ids] for end in (0, count - 1)]
    return {
        ZERO_IN_MEAN: lambda: [_means(values, ids, count, extra=1)],
        SUM_NOT_MEAN: lambda: [right * sizes],
        GROUP_ZERO_DROPPED: lambda: [torch.cat([0 * right[:1], right[1:]])],
        EMPTY_IS_NAN: lambda: [right * sizes / sizes],
        # With no padding, a mask that is the wrong way round gives zeros too.
        RESULT_DROPPED: lambda: [0 * right] if PADDING in ids else [],
        NOT_EXPANDED: lambda: [torch.cat([right[:, :1], 0 * right[:, 1:]], dim=1)],
        # Padding whose values were set to 0 still counts in the number of rows.
        PADDING_COUNTED: lambda: [_means(rows, to, count) for to in moved for rows in (values, values * real)],
    }


def _is_right(answer: Answer, values: Tensor, ids: list[int], count: int) -> bool:
    return matches(answer(values, torch.tensor(ids, device=values.device), count), _means(values, ids, count))


def _expect_means(
    answer: Answer, draw: Draw, ids: list[int], count: int, features: int, diagnose: bool = True, zeros: bool = False
) -> None:
    # Each column has one sign, so no mean is near 0 and every mistake shows. Eighths show any rounding.
    values = draw.distinct(len(ids), features) + 0.125
    values[:, 0] *= -1
    if zeros:
        values[0] = 0
    segments = torch.tensor(ids, device=draw.device)
    result = call_on_used_memory(answer, values=values, segments=segments, count=count)
    real, order = [id_ for id_ in ids if id_ != PADDING], segments.argsort()
    present = sorted(set(real))
    packed = [id_ if id_ == PADDING else present.index(id_) for id_ in ids]
    right = _means(values, ids, count)
    probes: Probes = {
        COUNT_NOT_USED: lambda: result.shape[1:] == (features,) and len(result) != count,
        ONLY_UNPADDED: lambda: real and real != ids and _is_right(answer, values[segments != PADDING], real, count),
        EMPTY_MISHANDLED: lambda: 0 < len(present) < count and _is_right(answer, values, packed, len(present)),
        SORTED_ASSUMED: lambda: _is_right(answer, values[order], sorted(ids), count),
        ONLY_POSITIVE: lambda: right_if_positive(
            lambda x: answer(x, segments, count), lambda x: _means(x, ids, count), values
        ),
        WRONG_DIVISOR: lambda: (
            0 < len(present) == count and all(is_multiple(result[id_], right[id_]) for id_ in present)
        ),
    }
    mistakes = _signatures(values, ids, count) if diagnose else None
    with probing(probes):
        expect_picked(result, right, mistakes, given=f"`segments` is {ids} and `count` is {count}.")


@segment_mean.case("each group gets the mean of its rows")
def means(answer: Answer, draw: Draw) -> None:
    _expect_means(answer, draw, [2, 0, *draw.shuffled([0, 0, 1, 2])], 3, draw.choice([2, 4]))


@segment_mean.case("an empty group gets zeros, even the last one")
def empty_segments(answer: Answer, draw: Draw) -> None:
    _expect_means(answer, draw, draw.shuffled([1, 1, 3, 3, 3, 1, 3]), 5, draw.integer(2, 4))


@segment_mean.case("rows marked -1 belong to no group")
def padding(answer: Answer, draw: Draw) -> None:
    _expect_means(answer, draw, [PADDING, *draw.shuffled([0, 0, 1, 2, PADDING]), 2], 3, draw.choice([2, 4]))


@segment_mean.case("any size may be 1, a value may be 0, and every row may be padding")
def extremes(answer: Answer, draw: Draw) -> None:
    for ids, count, features in [
        ([0, 0, 0], 1, 2),
        ([1, 0, 1], 2, 1),
        ([1], 3, 2),
        ([0, PADDING, 0], 4, 2),
        ([PADDING] * 3, 2, 4),
    ]:
        _expect_means(answer, draw, ids, count, features, diagnose=False)
    _expect_means(answer, draw, [1, 0, 1, 0], 2, 3, diagnose=False, zeros=True)


@segment_mean.case("the gradient flows back to the values")
def means_gradient(answer: Answer, draw: Draw) -> None:
    ids = draw.shuffled([0, 0, 0, 2, PADDING])
    segments, values = torch.tensor(ids, device=draw.device), draw.normal(5, 2)
    values[ids.index(2), 0] = 0  # A mean of 0 has a gradient too.
    expect_backward(lambda x: answer(x, segments, 4), lambda x: _means(x, ids, 4), values, "`values`")


@segment_mean.case("it works on the device of its inputs")
def means_on_any_device(answer: Answer, draw: Draw) -> None:
    segments, values = torch.tensor(draw.shuffled([0, 0, 0, 2, PADDING])), draw.normal(5, 2)
    expect_follows_device(lambda device: answer(values.to(device), segments.to(device), 3))

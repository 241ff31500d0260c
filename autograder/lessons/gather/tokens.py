"""The vector of each sequence's last real token."""

from contextlib import suppress

import torch
from torch import Tensor

from autograder.checking import Answer, Draw, Mistake, expect_follows_device, matches, new_exercise
from autograder.lessons.gather.mistakes import (
    ALL_PAIRS,
    INDEX_ERRORS,
    NOT_EXPANDED,
    ONLY_ALONE,
    ONLY_FLOAT32,
    ONLY_POSITIVE,
)
from autograder.lessons.gather.picking import (
    Probes,
    Signatures,
    call,
    expect_backward,
    expect_picked,
    probing,
    right_alone,
    right_for_float32,
    right_if_positive,
)

COUNTED_MASK = Mistake(
    "counted-the-mask",
    "You read the position given by the number of real tokens.",
    "The count minus 1 is the last real position only if all the padding is on the right. Look for the "
    "largest position where the mask is 1.",
)
LAST_COLUMN = Mistake(
    "last-column",
    "You read the last position, even where it is padding.",
    "The last position is a real token only if all the padding is on the left. Use the mask.",
)
FIRST_TOKEN = Mistake(
    "first-token",
    "You read the first real token, not the last.",
    "When several values tie, `argmax` gives the first of them. Make later positions count for more.",
)
MASK_AS_POSITIONS = Mistake(
    "mask-as-positions",
    "You used the ones and zeros of the mask as positions.",
    "An int64 tensor in square brackets lists positions. Only a bool tensor selects: use `mask.bool()`.",
)
GAP_MISSED = Mistake(
    "gap-missed",
    "Your code is right only if the real tokens have no padding between them.",
    "The first real position plus the count, or the place where the first run of ones ends, is too early if there "
    "is a gap. Look for the largest position where the mask is 1.",
)
PADDING_READ = Mistake(
    "padding-read",
    "You read a position that is padding.",
    "Print your positions beside the mask. They count from 0, so a position `p` in a flipped row is `T - 1 - p`.",
)
EARLIER_TOKEN = Mistake(
    "earlier-token",
    "You read a real token, but not the last one.",
    "Print your positions beside the mask. Each should be the largest position where its row holds a 1.",
)

last_token = new_exercise(
    "last_token",
    errors=INDEX_ERRORS,
    hints=[
        "Work in two steps: find one position for each sequence, then read a whole vector there.",
        "Number the positions 0, 1, 2 and so on, and set the numbers of the padding to 0. Which is the largest?",
        "For `gather` along axis 1, the index needs the shape (B, 1, D): the same position for every feature.",
    ],
)


def _read(hidden: Tensor, positions: list[int]) -> Tensor:
    return torch.stack([hidden[row, position] for row, position in enumerate(positions)])


def _last(rows: list[list[int]]) -> list[int]:
    return [max(position for position, real in enumerate(row) if real) for row in rows]


def _runs(length: int, *spans: tuple[int, int]) -> list[list[int]]:
    """A mask with one row for each (start, stop) of the real tokens."""
    return [[int(start <= position < stop) for position in range(length)] for start, stop in spans]


def _without_gaps(row: list[int]) -> list[int]:
    return [int(any(row[: position + 1]) and any(row[position:])) for position in range(len(row))]


def _positions_read(hidden: Tensor, result: Tensor) -> list[int]:
    """Where each row of the result is in its own sequence. It is empty unless all of them are there."""
    if result.shape != hidden[:, 0].shape or result.layout != torch.strided or result.device != hidden.device:
        return []
    found = (hidden == result[:, None]).all(2)
    return found.int().argmax(1).tolist() if found.any(1).all() else []


def _expect_last(
    answer: Answer, draw: Draw, rows: list[list[int]], hidden: Tensor | None = None, diagnose: bool = True
) -> None:
    hidden = draw.distinct(len(rows), len(rows[0]), 2) if hidden is None else hidden
    mask, last = draw.laid_out(torch.tensor(rows, device=hidden.device)), _last(rows)
    result, expected = call(answer, hidden=hidden, mask=mask), _read(hidden, last)
    if matches(result, expected, tolerance=0):
        return
    mistakes: Signatures = {
        COUNTED_MASK: lambda: [_read(hidden, [sum(row) - 1 for row in rows])],
        LAST_COLUMN: lambda: [hidden[:, -1]],
        FIRST_TOKEN: lambda: [_read(hidden, [row.index(1) for row in rows])],
        MASK_AS_POSITIONS: lambda: [_read(hidden, [row[-1] for row in rows])],
        NOT_EXPANDED: lambda: [expected[:, 0], expected[:, :1].expand_as(expected)],
        ALL_PAIRS: lambda: [hidden[:, last], hidden[:, [sum(row) - 1 for row in rows]]],
    }
    with suppress(Exception):
        # One position for the whole batch can look like the first or the last.
        diagnose = diagnose and not right_alone(answer, expected, hidden, mask)
    read = _positions_read(hidden, result)
    both = (lambda x: answer(x, mask)), (lambda x: _read(x, last))
    probes: Probes = {
        ONLY_FLOAT32: lambda: right_for_float32(*both, hidden),
        ONLY_POSITIVE: lambda: right_if_positive(*both, hidden),
        ONLY_ALONE: lambda: right_alone(answer, expected, hidden, mask),
        GAP_MISSED: lambda: matches(answer(hidden, mask.new_tensor([_without_gaps(row) for row in rows])), expected),
        PADDING_READ: lambda: read and not all(row[place] for row, place in zip(rows, read, strict=True)),
        EARLIER_TOKEN: lambda: read and read != last,
    }
    given = f"`mask` is {rows}." if len(rows[0]) < 10 else f"`mask` has shape {tuple(mask.shape)}."
    if read and read != last:
        given += f" You read the positions {read}; the last real ones are {last}."
    with probing(probes):
        expect_picked(result, expected, mistakes if diagnose else None, given=given, tolerance=0)


@last_token.case("the padding may be on the right")
def right_padding(answer: Answer, draw: Draw) -> None:
    length = draw.integer(4, 6)
    _expect_last(answer, draw, _runs(length, *((0, stop) for stop in draw.shuffled([1, length - 1, length]))))


@last_token.case("the padding may be on the left")
def left_padding(answer: Answer, draw: Draw) -> None:
    length = draw.integer(4, 6)
    _expect_last(answer, draw, _runs(length, *((start, length) for start in draw.shuffled([0, 1, length - 1]))))


def _mixed(draw: Draw) -> list[list[int]]:
    length = draw.integer(7, 8)
    with_gaps = [
        start + [0] * (length - len(start)) for start in ([1, 0, 1, 1], [0, 1, 0, 1, 0, 1], [1, 0, 0, 0, 0, 0, 1])
    ]
    return draw.shuffled([*_runs(length, (0, 2), (2, length), (1, length - 2)), *with_gaps])


@last_token.case("one batch may have padding on both sides and in the middle")
def any_padding(answer: Answer, draw: Draw) -> None:
    rows = _mixed(draw)
    _expect_last(answer, draw, rows, draw.distinct(len(rows), len(rows[0]), draw.size(3, 5)))


@last_token.case("any size may be 1, and a sequence may be long")
def sizes_of_one(answer: Answer, draw: Draw) -> None:
    rows = _mixed(draw)
    _expect_last(answer, draw, rows, diagnose=False)
    _expect_last(answer, draw, rows[:1], diagnose=False)
    _expect_last(answer, draw, rows, draw.distinct(len(rows), len(rows[0]), 1), diagnose=False)
    _expect_last(answer, draw, [[1], [1], [1]], diagnose=False)
    _expect_last(answer, draw, _runs(300, (0, 290), (5, 300), (0, 3)), diagnose=False)


@last_token.case("a feature may be 0 or negative, and its dtype is kept")
def any_features(answer: Answer, draw: Draw) -> None:
    rows = _runs(4, (0, 3), (1, 3), (0, 2))  # No sequence reaches the last position.
    hidden = -draw.distinct(3, 4, 2)
    hidden[0, 2] = 0
    _expect_last(answer, draw, rows, hidden, diagnose=False)
    # Thirds do not survive a detour through float32.
    _expect_last(answer, draw, rows, draw.distinct(3, 4, 2, dtype=torch.float64) + 1 / 3, diagnose=False)


@last_token.case("the gradient flows back to the last tokens")
def last_token_gradient(answer: Answer, draw: Draw) -> None:
    rows = draw.shuffled(_runs(4, (0, 2), (1, 4), (1, 3)))
    mask, last = draw.laid_out(torch.tensor(rows, device=draw.device)), _last(rows)
    expect_backward(lambda x: answer(x, mask), lambda x: _read(x, last), draw.normal(3, 4, 2), "`hidden`")


@last_token.case("it works on the device of its inputs")
def last_token_on_any_device(answer: Answer, draw: Draw) -> None:
    mask = torch.tensor(_mixed(draw))
    hidden = draw.distinct(*mask.shape, 2)
    expect_follows_device(lambda device: answer(hidden.to(device), mask.to(device)))

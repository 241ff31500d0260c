"""The vector of each sequence's last real token."""

import torch
from torch import Tensor

from autograder.checking import Answer, Draw, Exercise, Mistake, expect_follows_device, expect_gradient
from autograder.lessons.gather.mistakes import ALL_PAIRS, INDEX_ERRORS, NOT_EXPANDED
from autograder.lessons.gather.picking import Signatures, call, expect_picked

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

last_token = Exercise(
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


def _expect_last(answer: Answer, draw: Draw, rows: list[list[int]], features: int = 2, diagnose: bool = True) -> None:
    hidden, mask = draw.distinct(len(rows), len(rows[0]), features), torch.tensor(rows, device=draw.device)
    expected = _read(hidden, _last(rows))
    mistakes: Signatures = {
        COUNTED_MASK: lambda: [_read(hidden, [sum(row) - 1 for row in rows])],
        LAST_COLUMN: lambda: [hidden[:, -1]],
        FIRST_TOKEN: lambda: [_read(hidden, [row.index(1) for row in rows])],
        NOT_EXPANDED: lambda: [expected[:, 0], expected[:, :1].expand_as(expected)],
        ALL_PAIRS: lambda: [hidden[:, _last(rows)], hidden[:, [sum(row) - 1 for row in rows]]],
    }
    result = call(answer, hidden=hidden, mask=mask)
    expect_picked(result, expected, mistakes if diagnose else None, given=f"`mask` is {rows}.", tolerance=0)


@last_token.case("the padding may be on the right")
def right_padding(answer: Answer, draw: Draw) -> None:
    length = draw.integer(4, 6)
    _expect_last(answer, draw, _runs(length, *((0, stop) for stop in draw.shuffled([1, length - 1, length]))))


@last_token.case("the padding may be on the left")
def left_padding(answer: Answer, draw: Draw) -> None:
    length = draw.integer(4, 6)
    _expect_last(answer, draw, _runs(length, *((start, length) for start in draw.shuffled([0, 1, length - 1]))))


def _mixed(draw: Draw) -> list[list[int]]:
    length = draw.integer(5, 6)
    with_gap = [1, 0, 1, 1] + [0] * (length - 4)
    return draw.shuffled([*_runs(length, (0, 2), (2, length), (1, length - 2)), with_gap])


@last_token.case("one batch may have padding on both sides and in the middle")
def any_padding(answer: Answer, draw: Draw) -> None:
    _expect_last(answer, draw, _mixed(draw), features=7)


@last_token.case("any size may be 1")
def sizes_of_one(answer: Answer, draw: Draw) -> None:
    rows = _mixed(draw)
    _expect_last(answer, draw, rows, diagnose=False)
    _expect_last(answer, draw, rows[:1], diagnose=False)
    _expect_last(answer, draw, _mixed(draw), features=1, diagnose=False)
    _expect_last(answer, draw, [[1], [1], [1]], diagnose=False)


@last_token.case("the gradient flows back to the last tokens")
def last_token_gradient(answer: Answer, draw: Draw) -> None:
    rows = draw.shuffled(_runs(4, (0, 2), (1, 4), (1, 3)))
    mask, last = torch.tensor(rows, device=draw.device), _last(rows)
    expect_gradient(lambda x: answer(x, mask), lambda x: _read(x, last), draw.normal(3, 4, 2), "`hidden`")


@last_token.case("it works on the device of its inputs")
def last_token_on_any_device(answer: Answer, draw: Draw) -> None:
    mask = torch.tensor(_mixed(draw))
    hidden = draw.distinct(*mask.shape, 2)
    expect_follows_device(lambda device: answer(hidden.to(device), mask.to(device)))

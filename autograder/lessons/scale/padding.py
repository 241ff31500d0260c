"""collate: rows of different lengths become one batch."""

import torch
from torch import Tensor

from autograder.checking import Answer, Draw, expect, expect_close, expect_unchanged, new_exercise
from autograder.checking.compare import describe
from autograder.lessons.scale.simulation import OnTheCpu

collate = new_exercise(
    "collate",
    [
        "A row of n ids gives n − 1 inputs and n − 1 targets. Work out the width first.",
        "The padding cannot be found by its value, because `pad` may be a real token. Use each row's length.",
        "Make two tensors with `torch.full`, one of `pad` and one of −100. Then copy each row into the start of both, "
        "without its last id and without its first.",
    ],
    kind=OnTheCpu,
)


def _rows(draw: Draw, lengths: list[int]) -> list[Tensor]:
    return list((draw.distinct(sum(lengths)) + 20).long().split(lengths))


def _check(answer: Answer, rows: list[Tensor], pad: int, multiple: int) -> None:
    ids = [row.tolist() for row in rows]
    places = range(next(width for width in range(0, 99, multiple) if all(len(row) <= width + 1 for row in ids)))
    inputs = torch.tensor([[row[i] if i + 1 < len(row) else pad for i in places] for row in ids])
    targets = torch.tensor([[row[i + 1] if i + 1 < len(row) else -100 for i in places] for row in ids])
    with expect_unchanged(rows=rows):
        result = answer(rows, pad, multiple)
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    expect(is_pair, f"The result is {describe(result)}; it should be the pair `(inputs, targets)`.")
    given = f"The rows have the lengths {[len(row) for row in ids]}, `pad` is {pad} and `multiple` is {multiple}."
    expect_close(result[0], inputs, "`inputs`", given=given, tolerance=0)
    expect_close(result[1], targets, "`targets`", given=given, tolerance=0)


@collate.case("inputs are filled up with `pad`, and targets with -100")
def plain(answer: Answer, draw: Draw) -> None:
    _check(answer, _rows(draw, [3, draw.integer(5, 6), 2]), 0, 1)


@collate.case("the width is rounded up to a multiple, and only if it is not one")
def rounded(answer: Answer, draw: Draw) -> None:
    for lengths, multiple in [([4, 2, 6], 4), ([7, 5], 3), ([2], 5), ([3, 3], 2)]:
        _check(answer, _rows(draw, lengths), 0, multiple)


@collate.case("`pad` may be any id, also one that the rows hold")
def pad_is_a_token(answer: Answer, draw: Draw) -> None:
    rows, pad = _rows(draw, [4, 6, 3]), draw.integer(1, 9)
    rows[0][-1] = rows[1][2] = rows[2][0] = pad
    rows[2][1] = 0
    _check(answer, rows, pad, 1)
    _check(answer, [row + 999_000 for row in rows] * 2, pad + 999_000, 4)

"""Select the largest values, process them, and put them back."""

import torch
from torch import Tensor

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    expect,
    expect_close,
    expect_follows_device,
    expect_gradient,
    expect_type,
    matches,
)
from autograder.lessons.gather.mistakes import INDEX_ERRORS, RESULT_DROPPED
from autograder.lessons.gather.picking import Signatures, call, expect_picked

BY_SIZE = Mistake(
    "ordered-by-size",
    "`layer` got the right values, but not in the order of the row.",
    "`topk` puts the largest value first. To keep the order of the row, sort the positions that it returns.",
)
SMALLEST = Mistake(
    "smallest-selected",
    "`layer` got the k smallest values of each row, not the largest.",
    "`sort` and `argsort` put the smallest value first. `topk` gives the largest.",
)
RANKS_AS_POSITIONS = Mistake(
    "ranks-as-positions",
    "`layer` got the first k values of each row, not the largest.",
    "`argsort` of k positions gives the numbers 0 to k - 1: places in that short list, not in the row. "
    "You need the sorted positions themselves.",
)
SCRAMBLED = Mistake(
    "order-not-restored",
    "The right values came back in the wrong places.",
    "To undo a `gather`, `scatter` with the very same index. Gathering again, or scattering with the "
    "positions in another order, mixes the values up.",
)
REST_LOST = Mistake(
    "rest-lost",
    "The values that were not selected became 0.",
    "`scatter` keeps what the destination holds at the other positions. Scatter into `x`, not into zeros.",
)
ADDED = Mistake(
    "added-not-replaced",
    "The output of `layer` was added to the old values.",
    "`scatter_add` adds to what is there. `scatter` replaces it.",
)

top_k_and_back = Exercise(
    "top_k_and_back",
    errors=INDEX_ERRORS,
    hints=[
        "`topk` returns values and positions. Here the positions are the useful part.",
        "Sort each row of positions from small to large. `sort` returns two tensors too: which one holds positions "
        "in `x`?",
        "Use that one index twice: to read from `x`, and to write the output of `layer` into a copy of `x`.",
    ],
)


def _layer(selected: Tensor) -> Tensor:
    """Depends on the order, and gives values that are nowhere in `x`."""
    return -selected.cumsum(-1)


def _given(x: Tensor, k: int) -> str:
    return f"`x` is {x.tolist()} and `k` is {k}. This `layer` turns a row [a, b, ...] into [-a, -a - b, ...]."


def _positions(x: Tensor, k: int) -> list[list[int]]:
    return [sorted(sorted(range(len(row)), key=row.__getitem__)[-k:]) for row in x.tolist()]


def _selected(x: Tensor, k: int) -> Tensor:
    return torch.stack([row[places] for row, places in zip(x, _positions(x, k), strict=True)])


def _put_back(x: Tensor, k: int, into: Tensor) -> Tensor:
    result = into.clone()
    for row, places in enumerate(_positions(x, k)):
        result[row, places] = _layer(x[row, places])
    return result


def _rows(draw: Draw, count: int, length: int, k: int) -> Tensor:
    """The k largest are not the first k. Their order is a rotation, which applying it twice does not undo."""
    rows = []
    for row in draw.distinct(count, length).sort().values.tolist():
        rest, top = draw.shuffled(row[:-k]), row[-k:][::-1]
        places = sorted([*draw.shuffled(range(1, length - 1))[: k - 1], length - 1])
        for place, value in zip(places, top[1:] + top[:1], strict=True):
            rest.insert(place, value)
        rows.append(rest)
    rows[1].append(rows[1].pop(0))  # Rows 0 and 1 now need different positions, so mixing them up shows.
    return torch.tensor(rows, device=draw.device)


def _expect_selection(answer: Answer, x: Tensor, k: int, diagnose: bool = True) -> Tensor:
    """Checks what `layer` gets, and returns the answer's result."""
    seen: list[Tensor] = []

    def layer(selected: Tensor) -> Tensor:
        seen.append(expect_type(selected, Tensor, "the input of `layer`").detach().clone())
        return _layer(selected)

    result = call(answer, x=x, k=k, layer=layer)
    expect(len(seen) == 1, f"`layer` was called {len(seen)} times; it should be called once.")
    expected = _selected(x, k)
    mistakes: dict[Mistake, object] = {
        BY_SIZE: lambda: _if_reordered(seen[0], expected),
        SMALLEST: lambda: _if_reordered(seen[0], x.sort().values[:, :k]),
        RANKS_AS_POSITIONS: lambda: _if_reordered(seen[0], x[:, :k]),
    }
    given = f"`x` is {x.tolist()} and `k` is {k}."
    expect_close(seen[0], expected, "the input of `layer`", mistakes=mistakes if diagnose else None, given=given)
    return result


def _if_reordered(actual: Tensor, values: Tensor) -> Tensor:
    """A signature that matches `actual` if each of its rows holds that row of `values`, in any order."""
    return actual if matches(actual.sort().values, values.sort().values) else values


@top_k_and_back.case("layer gets the k largest values, in their original order")
def selects_in_order(answer: Answer, draw: Draw) -> None:
    _expect_selection(answer, _rows(draw, 3, draw.integer(5, 6), 3), 3)


@top_k_and_back.case("each output goes back where its input came from, and the rest stays")
def puts_back(answer: Answer, draw: Draw) -> None:
    x, k = _rows(draw, 3, 6, 4), 4
    result, expected = _expect_selection(answer, x, k), _put_back(x, k, x)
    mistakes: Signatures = {
        SCRAMBLED: lambda: [_if_reordered(result, expected)] if result.shape == expected.shape else [],
        RESULT_DROPPED: lambda: [x],
        REST_LOST: lambda: [_put_back(x, k, 0 * x)],
        ADDED: lambda: [x + _put_back(x, k, 0 * x)],
    }
    expect_picked(result, expected, mistakes, given=_given(x, k))


@top_k_and_back.case("k may be 1 or the whole row, and the values may be negative")
def extremes(answer: Answer, draw: Draw) -> None:
    length = draw.integer(4, 6)
    for count, k in [(2, 1), (2, length), (1, 2)]:
        x = draw.distinct(count, length) - 40
        result = _expect_selection(answer, x, k, diagnose=False)
        expect_picked(result, _put_back(x, k, x), given=_given(x, k))


@top_k_and_back.case("the gradient flows back to x, through layer and around it")
def top_k_gradient(answer: Answer, draw: Draw) -> None:
    x = _rows(draw, 2, 5, 3)
    expect_gradient(lambda x: answer(x, 3, _layer), lambda x: _put_back(x, 3, x), x, "`x`")


@top_k_and_back.case("it works on the device of x")
def top_k_on_any_device(answer: Answer, draw: Draw) -> None:
    x = _rows(draw, 2, 5, 3)
    expect_follows_device(lambda device: answer(x.to(device), 3, _layer))

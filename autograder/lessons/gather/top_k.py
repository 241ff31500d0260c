"""Select the largest values, process them, and put them back."""

import torch
from torch import Tensor

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_follows_device,
    expect_type,
    matches,
    new_exercise,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.gather.mistakes import INDEX_ERRORS, ONLY_ALONE, ONLY_FLOAT32, ONLY_POSITIVE, RESULT_DROPPED
from autograder.lessons.gather.picking import (
    Probes,
    Signatures,
    call,
    expect_backward,
    expect_picked,
    probing,
    right_alone,
    right_if_positive,
)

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
LAYER_CALLS = Mistake(
    "layer-not-called-once",
    "`layer` was not called exactly once.",
    "The layer is expensive, and it may mix its values. Give it all the rows in one call, whatever `k` is.",
)
LAYER_SHAPE = Mistake(
    "layer-input-shape",
    "`layer` did not get a tensor of shape (B, k).",
    "It should see only the selected values, in their rows. A bool mask gives a flat list, `squeeze()` removes "
    "axes of size 1, and multiplying by a mask keeps all T columns.",
)
OTHERS_SELECTED = Mistake(
    "largest-not-selected",
    "`layer` did not get the k largest values of each row.",
    "Take the positions from `topk` on `x` itself, and read `x` at those positions.",
)
REST_CHANGED = Mistake(
    "rest-changed",
    "A value that was not selected has changed.",
    "Start from `x`, and write with the very index that you read with. `argsort` of that index, like the "
    "`.indices` of its `sort`, gives only the numbers 0 to k - 1.",
)
K_TOO_LARGE = shared.K_OUT_OF_RANGE.because(
    "You asked for more values than that axis holds. `k` counts along a row, and may be the whole row. Then "
    "there is no value number k + 1."
)
CLOSE_CONFUSED = Mistake(
    "close-values-confused",
    "Your code is right for values that are far apart, but not for close ones.",
    "Probably you compare them with a tolerance, or in a smaller dtype. Use the positions that `topk` finds in `x`.",
)

top_k_and_back = new_exercise(
    "top_k_and_back",
    errors=INDEX_ERRORS | {K_TOO_LARGE: r"selected (index|number) k out of range"},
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


def _from_first(selected: Tensor) -> Tensor:
    """Gives an exact 0 in each row."""
    return selected - selected[..., :1]


def _put_back(x: Tensor, k: int, into: Tensor, layer: Answer = _layer) -> Tensor:
    result = into.clone()
    for row, places in enumerate(_positions(x, k)):
        result[row, places] = layer(x[row, places])
    return result


def _probes(answer: Answer, x: Tensor, k: int) -> Probes:
    both = (lambda x: answer(x, k, _layer)), (lambda x: _put_back(x, k, x))
    return {
        ONLY_ALONE: lambda: right_alone(both[0], both[1](x), x),
        ONLY_POSITIVE: lambda: right_if_positive(*both, x),
    }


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
    return draw.laid_out(torch.tensor(rows, device=draw.device))


def _expect_selection(answer: Answer, x: Tensor, k: int, diagnose: bool = True) -> Tensor:
    """Checks what `layer` gets, and returns the answer's result."""
    seen: list[Tensor] = []

    def layer(selected: Tensor) -> Tensor:
        seen.append(expect_type(selected, Tensor, "the input of `layer`").detach().clone())
        return _layer(selected)

    result = call(answer, x=x, k=k, layer=layer)
    expect(len(seen) == 1, f"`layer` was called {len(seen)} times; it should be called once.", LAYER_CALLS)
    expected = _selected(x, k)
    mistakes: dict[Mistake, object] = {
        BY_SIZE: lambda: _if_reordered(seen[0], expected),
        SMALLEST: lambda: _if_reordered(seen[0], x.sort().values[:, :k]),
        RANKS_AS_POSITIONS: lambda: _if_reordered(seen[0], x[:, :k]),
    }
    given = f"`x` is {x.tolist()} and `k` is {k}."
    probes: Probes = {
        LAYER_SHAPE: lambda: seen[0].shape != expected.shape,
        **_probes(answer, x, k),
        OTHERS_SELECTED: lambda: not matches(seen[0].sort().values, expected.sort().values),
    }
    with probing(probes):
        expect_close(seen[0], expected, "the input of `layer`", mistakes=mistakes if diagnose else None, given=given)
    return result


def _expect_result(answer: Answer, x: Tensor, k: int) -> None:
    result = _expect_selection(answer, x, k, diagnose=False)
    with probing(_probes(answer, x, k)):
        expect_picked(result, _put_back(x, k, x), given=_given(x, k))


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
        # A maximum of old and new gives `x` too, but not where the outputs are the larger ones.
        RESULT_DROPPED: lambda: [x] if matches(answer(x - 100, k, _layer), x - 100) else [],
        REST_LOST: lambda: [_put_back(x, k, 0 * x)],
        ADDED: lambda: [x + _put_back(x, k, 0 * x)],
    }
    rest = expected == x
    with probing({**_probes(answer, x, k), REST_CHANGED: lambda: not matches(result[rest], x[rest])}):
        expect_picked(result, expected, mistakes, given=_given(x, k))


@top_k_and_back.case("k may be 1 or the whole row, and the values may be negative")
def extremes(answer: Answer, draw: Draw) -> None:
    length = draw.integer(4, 6)
    for count, k in [(3, 2), (2, 1), (2, length), (1, 2)]:
        x = draw.distinct(count, length)
        # With three rows, each selects a positive value and a 0.
        x = x - x.topk(2).values[:, 1:] if count == 3 else x - 40
        _expect_result(answer, x, k)
    _expect_result(answer, draw.distinct(2, 1), 1)
    _expect_result(answer, 200 * _rows(draw, 2, 5, 3), 3)  # A softmax would make all but the largest equal.
    # Each value that one row selects is also in the other row, which must not select it.
    order = torch.tensor(draw.shuffled(range(1, 13)), device=draw.device).float()
    _expect_result(answer, draw.laid_out(torch.stack([order, order.flip(0) + 3])), 3)


@top_k_and_back.case("an output may be 0, and values that are close stay apart")
def exact_values(answer: Answer, draw: Draw) -> None:
    x = _rows(draw, 2, 5, 3)
    given = f"`x` is {x.tolist()} and `k` is 3. This `layer` turns a row [a, b, c] into [0, b - a, c - a]."
    expect_picked(call(answer, x=x, k=3, layer=_from_first), _put_back(x, 3, x, _from_first), given=given)

    precise = x.to(draw.device_for(torch.float64)).double()
    # Thirds do not survive a detour through float32, and the close values all become equal there.
    for mistake, values in [(ONLY_FLOAT32, precise + 1 / 3), (CLOSE_CONFUSED, 1 + precise / 2**30)]:
        with probing({mistake: lambda: matches(answer(x, 3, _layer), _put_back(x, 3, x))}):
            result, given = call(answer, x=values, k=3, layer=_layer), f"`x` is float64. {_given(values, 3)}"
            expect_picked(result, _put_back(values, 3, values), given=given, tolerance=1e-12)


@top_k_and_back.case("the gradient flows back to x, through layer and around it")
def top_k_gradient(answer: Answer, draw: Draw) -> None:
    x = _rows(draw, 2, 5, 3)
    expect_backward(lambda x: answer(x, 3, _layer), lambda x: _put_back(x, 3, x), x, "`x`")


@top_k_and_back.case("it works on the device of x")
def top_k_on_any_device(answer: Answer, draw: Draw) -> None:
    x = _rows(draw, 2, 5, 3)
    expect_follows_device(lambda device: answer(x.to(device), 3, _layer))

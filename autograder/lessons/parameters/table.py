"""Listing what a model holds: parameters, frozen parameters and buffers."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    OneOf,
    expect,
    expect_close,
    expect_same_modes,
    expect_same_parameters,
    expect_unchanged,
    matches,
    new_exercise,
)
from autograder.checking.compare import describe
from autograder.checking.expectations import otherwise
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import BUFFERS_MISSING
from autograder.lessons.parameters.mistakes import FIRST_NAME_LOST, NO_LENGTH
from autograder.lessons.parameters.models import chain, expect_same_gradients

ITERATOR_USED_TWICE = Mistake(
    "iterator-used-twice",
    "You looped over an iterator that was already used up.",
    "`parameters()`, `buffers()` and their `named_` forms give their items once. A second loop gets nothing. "
    "Call the method again, or keep the items in a list.",
)
SIZE_IS_LENGTH = Mistake(
    "size-is-length",
    "Your sizes count only the first axis.",
    "`len(tensor)` is the length of the first axis. `tensor.numel()` is the number of values.",
)
NOTHING_TRAINABLE = Mistake(
    "nothing-trainable",
    "No parameter is marked as trainable in your table.",
    "Read `requires_grad` from the tensors of `named_parameters()`. In `state_dict()` it is always False, and "
    "`.grad` is None until the first `backward()`.",
)
FROZEN_MISLABELLED = Mistake(
    "frozen-mislabelled",
    "A frozen parameter has the wrong kind.",
    "A frozen parameter is still in `named_parameters()`, and it is not a buffer. Its `requires_grad` is False.",
)
TIED_COUNTED_TWICE = Mistake(
    "tied-counted-twice",
    "A tied weight is counted twice.",
    "`state_dict()` and a loop over the layers meet a tied weight under each of its names. The whole model's "
    "`named_parameters()` gives it once.",
)
ROW_MALFORMED = Mistake(
    "row-malformed",
    "A row is not `(kind, size, share)`.",
    "Each value of the dict has these three items, in this order. The name is the key.",
)
NOT_PYTHON_NUMBERS = shared.NOT_PYTHON_NUMBERS.because(
    "A size must be an `int`, and a share a `float`. `numel()` gives an `int`. NumPy and tensor functions, "
    "such as `prod`, give their own types."
)
SHARE_ROUNDED = shared.RESULTS_ROUNDED.because(
    "In a large model, a small tensor's share would become 0. Round only when you print."
)
BUFFER_MISLABELLED = Mistake(
    "buffer-mislabelled",
    "A buffer has the wrong kind.",
    'Everything from `named_buffers()` is a `"buffer"`, whatever its name and its `requires_grad` are.',
)
TOTAL_WRONG = Mistake(
    "total-wrong",
    "The sizes are right, but the shares do not add up to 1.",
    "Divide each size by the sum of all the rows: trainable, frozen and buffer. A share is not a percentage.",
)
TIED_ROW_RENAMED = FIRST_NAME_LOST.because(
    "A tied tensor's row takes its first name. If you collect the tensors in a dict by identity, a later "
    "name overwrites the first one."
)
TAKEN_FOR_TIED = Mistake(
    "taken-for-tied",
    "You took two different parameters for one tied weight.",
    "Tied means one object. Equal values, equal shapes and even shared memory do not make a tie.",
)

parameter_table = new_exercise(
    "parameter_table",
    errors=NO_LENGTH,
    hints=[
        "Two methods of the model give all the rows: one for parameters and one for buffers.",
        "A share needs the total, so go over the tensors twice. Keep them in a list or a dict for that.",
        "`numel()` gives a tensor's size. `requires_grad` tells a trainable parameter from a frozen one.",
    ],
)


class _Row(NamedTuple):
    name: str
    kind: str
    shape: tuple[int, ...]


def _linear(name: str, inputs: int, outputs: int) -> list[_Row]:
    return [_Row(f"{name}.weight", "trainable", (outputs, inputs)), _Row(f"{name}.bias", "trainable", (outputs,))]


def _labelled(table: object) -> Any:
    """Names the three items of each row, so that a message can say which one is wrong."""
    if not isinstance(table, Mapping):
        return table
    for name, row in table.items():
        evidence = f"The row of `{name}` is {describe(row)}; it should be the three items `(kind, size, share)`."
        expect(isinstance(row, tuple | list) and len(row) == 3, evidence, ROW_MALFORMED)
        evidence = f"The row of `{name}` holds {', '.join(map(describe, row))}."
        expect(isinstance(row[0], str) and not any(isinstance(n, str) for n in row[1:]), evidence, ROW_MALFORMED)
        expect(not (isinstance(row[1], float) and 0 < row[1] < 1), evidence, ROW_MALFORMED)
        expect(isinstance(row[1], int) and isinstance(row[2], float), evidence, NOT_PYTHON_NUMBERS)
    return {name: dict(zip(("kind", "size", "share"), row, strict=True)) for name, row in table.items()}


def _table(rows: list[_Row], counted: list[_Row] | None = None) -> Any:
    total = sum(math.prod(row.shape) for row in counted or rows)
    return _labelled({row.name: (row.kind, math.prod(row.shape), math.prod(row.shape) / total) for row in rows})


def _relabelled(rows: list[_Row], old: str, *new: str) -> OneOf:
    return OneOf(*(_table([row._replace(kind=kind) if row.kind == old else row for row in rows]) for kind in new))


class _Watched(Iterator[Any]):
    """An iterator that reports when it is asked for more after it has ended."""

    def __init__(self, items: Iterator[Any], report: Callable[[], None]) -> None:
        self.items, self.report, self.ended = items, report, False

    def __next__(self) -> Any:
        if self.ended:
            self.report()
        try:
            return next(self.items)
        except StopIteration:
            self.ended = True
            raise


@contextmanager
def _reused_iterators(model: nn.Module) -> Iterator[list[str]]:
    """Yields a list that receives a method's name when its iterator is used a second time."""
    reused: list[str] = []

    def watch(name: str) -> Callable[..., _Watched]:
        method = getattr(model, name)
        return lambda *args, **kwargs: _Watched(method(*args, **kwargs), lambda: reused.append(name))

    names = ("parameters", "named_parameters", "buffers", "named_buffers")
    vars(model).update({name: watch(name) for name in names})
    yield reused
    for name in names:
        del vars(model)[name]


def _column(table: Mapping, key: str) -> dict[str, Any]:
    return {name: row[key] for name, row in table.items()}


def _wrong_column(result: object, right: Mapping) -> Mistake | None:
    if not (isinstance(result, Mapping) and _column(result, "size") == _column(right, "size")):
        return None
    if wrong := {row["kind"] for name, row in right.items() if row["kind"] != result[name]["kind"]}:
        return BUFFER_MISLABELLED if "buffer" in wrong else FROZEN_MISLABELLED if "frozen" in wrong else None
    return TOTAL_WRONG if abs(sum(_column(result, "share").values()) - 1) > 1e-3 else None


def _expect_not_rounded(result: object, right: Mapping) -> None:
    if isinstance(result, Mapping) and (yours := _column(result, "share")) != (shares := _column(right, "share")):
        for digits in range(1, 13):
            rounded = {name: round(share, digits) for name, share in shares.items()}
            expect(yours != rounded, f"Each share is cut to {digits} decimal places.", SHARE_ROUNDED)


def _expect_table(
    answer: Answer, model: nn.Module, rows: list[_Row], mistakes: Mapping[Mistake, object], given: str = ""
) -> None:
    result, right = None, _table(rows)
    with (
        expect_unchanged(model=model),
        expect_same_parameters(model),
        expect_same_modes(model),
        _reused_iterators(model) as reused,
    ):
        try:
            result = _labelled(answer(model))
        except ZeroDivisionError:
            if not reused:  # A used-up iterator gives a total of 0.
                raise
    if reused:
        evidence = f"Your second loop over one result of `{reused[0]}()` got no items."
        expect(matches(result, right), evidence, ITERATOR_USED_TWICE)
    _expect_not_rounded(result, right)
    with otherwise(lambda: _wrong_column(result, right)):
        expect_close(result, right, mistakes=mistakes, given=given)


@parameter_table.case("each parameter has a row with its kind, its size and its share")
def lists_parameters(answer: Answer, draw: Draw) -> None:
    a, b, c = draw.sizes(3)
    model = draw.module(chain(body=nn.Sequential(nn.Linear(a, b), nn.ReLU()), head=nn.Linear(b, c)))
    rows = _linear("body.0", a, b) + _linear("head", b, c)
    mistakes = {
        SIZE_IS_LENGTH: _table([row._replace(shape=row.shape[:1]) for row in rows]),
        NOTHING_TRAINABLE: _relabelled(rows, "trainable", "frozen", "buffer"),
    }
    _expect_table(answer, model, rows, mistakes)


@parameter_table.case("buffers have rows too, and they count in the total")
def lists_buffers(answer: Answer, draw: Draw) -> None:
    a, b = draw.sizes(2)
    empty = nn.BatchNorm2d(b, affine=False, track_running_stats=False)  # All its tensors are None.
    model = chain(block=nn.Sequential(nn.Conv2d(a, b, 3, bias=False), nn.BatchNorm2d(b), empty))
    model.register_parameter("gain", nn.Parameter(torch.zeros(())))
    model.register_buffer("offset", draw.normal(a, 1, b))
    parameters = [_Row("gain", "trainable", ()), _Row("block.0.weight", "trainable", (b, a, 3, 3))]
    parameters += [_Row(f"block.1.{name}", "trainable", (b,)) for name in ("weight", "bias")]
    rows = parameters + [_Row(f"block.1.running_{name}", "buffer", (b,)) for name in ("mean", "var")]
    rows += [_Row("block.1.num_batches_tracked", "buffer", ()), _Row("offset", "buffer", (a, 1, b))]
    mistakes = {BUFFERS_MISSING: OneOf(_table(parameters), _table(rows, counted=parameters))}
    given = "The model has a BatchNorm, and a parameter and a buffer of its own."
    _expect_table(answer, draw.module(model), rows, mistakes, given)
    _expect_table(answer, nn.Tanh(), [], {}, "The model has no tensors.")


@parameter_table.case("a frozen parameter is marked as frozen")
def marks_frozen(answer: Answer, draw: Draw) -> None:
    a, b, c = draw.sizes(3)
    model = draw.module(nn.Sequential(nn.Linear(a, b).eval(), nn.Linear(b, c).half()))
    frozen = [draw.choice(["0.weight", "0.bias"]), "1.weight"]
    for name in frozen:
        model.get_parameter(name).requires_grad = False
    rows = [r._replace(kind="frozen") if r.name in frozen else r for r in _linear("0", a, b) + _linear("1", b, c)]
    mistakes = {FROZEN_MISLABELLED: _relabelled(rows, "frozen", "trainable", "buffer")}
    given = f"`{frozen[0]}` and `{frozen[1]}` are frozen. Layer 0 is in evaluation mode, and layer 1 is in float16."
    with expect_same_gradients(model):
        _expect_table(answer, model, rows, mistakes, given)


@parameter_table.case("a tied weight has one row, under its first name")
def counts_a_tie_once(answer: Answer, draw: Draw) -> None:
    size = draw.size()
    first, middle, last = (draw.module(nn.Linear(size, size)) for _ in range(3))
    last.weight = first.weight
    middle.weight = nn.Parameter(first.weight.detach())
    for layer, table in zip((first, last), [draw.normal(2, size).requires_grad_()] * 2, strict=True):
        layer.register_buffer("table", table)
    every = [row for name in ("start", "middle", "end") for row in _linear(name, size, size)]
    every += [_Row(f"{name}.table", "buffer", (2, size)) for name in ("start", "end")]

    def without(*names: str) -> list[_Row]:
        return [row for row in every if row.name not in names]

    rows, again = without("end.weight", "end.table"), [every, without("end.weight"), without("end.table")]
    pairs = [pair for more in again for pair in ((more, more), (more, rows), (rows, more))]
    mistakes = {
        TIED_COUNTED_TWICE: OneOf(*(partial(_table, *pair) for pair in pairs)),
        TIED_ROW_RENAMED: OneOf(*(partial(_table, without("start.weight", f"{n}.table")) for n in ("start", "end"))),
        TAKEN_FOR_TIED: lambda: _table([row for row in rows if row.name != "middle.weight"]),
    }
    given = "`end.weight` is tied to `start.weight`, and so are the two `table` buffers. `middle.weight` is not tied."
    _expect_table(answer, chain(start=first, middle=middle, end=last), rows, mistakes, given)

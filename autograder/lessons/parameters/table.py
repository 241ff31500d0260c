"""Listing what a model holds: parameters, frozen parameters and buffers."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    OneOf,
    expect,
    expect_close,
    expect_same_parameters,
    expect_unchanged,
    matches,
)
from autograder.checking.compare import describe
from autograder.lessons import mistakes as shared
from autograder.lessons.parameters.models import chain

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
BUFFERS_MISSING = shared.BUFFERS_MISSING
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

parameter_table = Exercise(
    "parameter_table",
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


def _labelled(table: object) -> object:
    """Names the three items of each row, so that a message can say which one is wrong."""
    if not isinstance(table, Mapping):
        return table
    for name, row in table.items():
        evidence = f"The row of `{name}` is {describe(row)}; it should be the three items `(kind, size, share)`."
        expect(isinstance(row, tuple | list) and len(row) == 3, evidence)
    return {name: dict(zip(("kind", "size", "share"), row, strict=True)) for name, row in table.items()}


def _table(rows: list[_Row], counted: list[_Row] | None = None) -> object:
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


def _expect_table(
    answer: Answer, model: nn.Module, rows: list[_Row], mistakes: Mapping[Mistake, object], given: str = ""
) -> None:
    result = None
    with expect_unchanged(model=model), expect_same_parameters(model), _reused_iterators(model) as reused:
        try:
            result = _labelled(answer(model))
        except ZeroDivisionError:
            if not reused:  # A used-up iterator gives a total of 0.
                raise
    if reused:
        evidence = f"Your second loop over one result of `{reused[0]}()` got no items."
        expect(matches(result, _table(rows)), evidence, ITERATOR_USED_TWICE)
    expect_close(result, _table(rows), mistakes=mistakes, given=given)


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
    model = chain(block=nn.Sequential(nn.Conv2d(a, b, 3, bias=False), nn.BatchNorm2d(b)))
    model.register_buffer("offset", draw.normal(a, 1, 1))
    parameters = [_Row("block.0.weight", "trainable", (b, a, 3, 3))]
    parameters += [_Row(f"block.1.{name}", "trainable", (b,)) for name in ("weight", "bias")]
    rows = parameters + [_Row(f"block.1.running_{name}", "buffer", (b,)) for name in ("mean", "var")]
    rows += [_Row("block.1.num_batches_tracked", "buffer", ()), _Row("offset", "buffer", (a, 1, 1))]
    mistakes = {BUFFERS_MISSING: OneOf(_table(parameters), _table(rows, counted=parameters))}
    _expect_table(answer, draw.module(model), rows, mistakes, "The model has a BatchNorm and a buffer of its own.")


@parameter_table.case("a frozen parameter is marked as frozen")
def marks_frozen(answer: Answer, draw: Draw) -> None:
    a, b, c = draw.sizes(3)
    model = draw.module(nn.Sequential(nn.Linear(a, b), nn.Linear(b, c)))
    frozen = draw.choice(["0.weight", "0.bias", "1.weight"])
    model.get_parameter(frozen).requires_grad = False
    rows = [r._replace(kind="frozen") if r.name == frozen else r for r in _linear("0", a, b) + _linear("1", b, c)]
    mistakes = {FROZEN_MISLABELLED: _relabelled(rows, "frozen", "trainable", "buffer")}
    _expect_table(answer, model, rows, mistakes, f"`{frozen}` is frozen.")


@parameter_table.case("a tied weight has one row, under its first name")
def counts_a_tie_once(answer: Answer, draw: Draw) -> None:
    size = draw.integer(2, 6)
    model = draw.module(nn.Sequential(*(nn.Linear(size, size) for _ in range(3))))
    model[2].weight = model[0].weight
    # Equal values are not a tie.
    model.get_parameter("1.weight").detach().copy_(model.get_parameter("0.weight").detach())
    every = [row for name in "012" for row in _linear(name, size, size)]
    rows = [row for row in every if row.name != "2.weight"]
    mistakes = {TIED_COUNTED_TWICE: OneOf(_table(every), _table(every, counted=rows), _table(rows, counted=every))}
    _expect_table(answer, model, rows, mistakes, "`2.weight` is tied to `0.weight`. `1.weight` is only equal to it.")

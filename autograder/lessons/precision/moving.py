"""A nested batch that goes to a device and a dtype."""

import math
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, fail, matches, new_exercise
from autograder.checking.compare import describe
from autograder.checking.mistakes import INPUT_CHANGED, WRONG_DEVICE
from autograder.lessons.mistakes import PRECISION_LOST

NOTHING_MOVED = Mistake(
    "to-result-dropped",
    "A tensor comes back with its old device and its old dtype.",
    "A tensor's `.to` does not change the tensor. It returns the result, and that result must go into your new batch. "
    "Find tensors with `isinstance`, which is true for an `nn.Parameter` too.",
)
CONTAINER_SKIPPED = Mistake(
    "container-skipped",
    "The tensors in one of the containers were left as they were.",
    "Dicts, lists and tuples can all hold each other. Let your function call itself for each item of all three.",
)
CONTAINER_CHANGED = Mistake(
    "container-type-changed",
    "A container comes back as another type.",
    "Round brackets around a comprehension make a generator, and square ones make a list. `tuple(...)` makes a tuple.",
)
IDS_MADE_FLOAT = Mistake(
    "ids-made-float",
    "A tensor of integers or bools was converted to a floating-point dtype.",
    "A tensor's `.to(dtype)` converts whatever it holds. Ask `is_floating_point()` first.",
)
INTEGERS_CHANGED = Mistake(
    "integer-dtype-changed",
    "A tensor of integers or bools got another integer dtype.",
    "A mask must stay a bool. Give these tensors only the device.",
)
INTEGERS_LEFT = Mistake(
    "integers-left-behind",
    "A tensor of integers or bools was not moved.",
    "Token ids and masks keep their dtype, but the model needs them on its device.",
)
FLOAT_NOT_CONVERTED = Mistake(
    "float-not-converted",
    "A floating-point tensor does not have the dtype that was asked for.",
    "Use the argument `dtype`, for every precision. `is_floating_point()` is true for 64 and 16 bits too.",
)
OTHER_VALUE_CHANGED = Mistake(
    "other-value-changed",
    "A value that is not a tensor was changed or lost.",
    "Strings, numbers and `None` need nothing. End your function with a line that returns such a value as it is.",
)
VALUES_ALTERED = Mistake(
    "moved-with-other-values",
    "A tensor has the right dtype and device, but not the values that one conversion gives.",
    "Each dtype on the way can round or overflow. Convert once, straight to `dtype`, and change nothing else.",
)
TAKEN_FOR_TENSOR = Mistake(
    "taken-for-a-tensor",
    "Your code used another value as if it were a tensor.",
    "An item can be a container, a string, a number or `None`. Test with `isinstance(item, torch.Tensor)` first.",
)
STRING_ENTERED = Mistake(
    "endless-recursion",
    "Your function calls itself without end.",
    "A string is a sequence too, and each of its letters is a string again. Go only into dicts, lists and tuples.",
)

move_batch = new_exercise(
    "move_batch",
    errors={
        TAKEN_FOR_TENSOR: r"'(str|int|float|bool|NoneType|list|tuple|dict)' object has no attribute "
        r"'(to|is_floating_point|dtype)'|is_floating_point\(\): argument 'input'",
        STRING_ENTERED: "RecursionError",
    },
    hints=[
        "There are four kinds of value: a tensor, a dict, a list or tuple, and anything else. Handle each in turn.",
        "For a container, call `move_batch` on each item, and build a new container from the results.",
        "`tensor.is_floating_point()` says whether a tensor gets the dtype. Every tensor gets the device.",
    ],
)

_META = torch.device("meta")


def _pairs(actual: Any, given: Any, where: str) -> Iterator[tuple[Any, Tensor, str]]:
    """Each given tensor, with what stands in its place. All else must be as it was given."""
    if isinstance(given, Tensor):
        yield actual, given, where
    elif isinstance(given, dict | list | tuple):
        evidence = f"`{where}` is {describe(actual)}; it should be {describe(given)}."
        is_container = isinstance(actual, dict | list | tuple | Iterator)
        expect(type(actual) is type(given), evidence, CONTAINER_CHANGED if is_container else None)
        keys, found = (list(one) if isinstance(one, dict) else list(range(len(one))) for one in (given, actual))
        if set(found) != set(keys):
            others = sum(not isinstance(given[key], Tensor | dict | list | tuple) for key in keys)
            mistake = OTHER_VALUE_CHANGED if 0 < len(keys) - len(found) <= others else None
            fail(f"`{where}` has the keys or indices {found}; it should have {keys}.", mistake)
        for key in keys:
            yield from _pairs(actual[key], given[key], f"{where}[{key!r}]")
    elif type(actual) is not type(given) or actual != given:
        fail(f"`{where}` is {describe(actual)}; it should still be {describe(given)}.", OTHER_VALUE_CHANGED)


def _mistake(actual: Tensor, given: Tensor, dtype: torch.dtype, is_skipped: bool) -> Mistake:
    if is_skipped:
        return CONTAINER_SKIPPED
    if not given.is_floating_point():
        if actual.dtype == given.dtype:
            return INTEGERS_LEFT
        return IDS_MADE_FLOAT if actual.is_floating_point() else INTEGERS_CHANGED
    if actual.dtype == dtype:
        return WRONG_DEVICE.because("Move every tensor to the argument `device`, also one that has the right dtype.")
    return NOTHING_MOVED if _form(actual) == _form(given) and given.dtype == torch.float32 else FLOAT_NOT_CONVERTED


def _form(value: object) -> tuple[torch.dtype, torch.device] | None:
    return (value.dtype, value.device) if isinstance(value, Tensor) else None


def _copied(item: Any, made: dict[int, Any]) -> Any:
    """What stands in two places of the batch does so in the copy too."""
    if id(item) not in made:
        if isinstance(item, dict):
            made[id(item)] = {key: _copied(one, made) for key, one in item.items()}
        elif isinstance(item, list | tuple):
            made[id(item)] = type(item)(_copied(one, made) for one in item)
        else:
            made[id(item)] = item.clone() if type(item) is Tensor else deepcopy(item)
    return made[id(item)]


def _expect_moved(answer: Answer, batch: Any, dtype: torch.dtype, home: torch.device) -> None:
    """First to "meta", where every tensor must move, and then to `home`, where the values can be read."""
    for device in (_META, home):
        copy = _copied(batch, {})
        pairs = list(_pairs(answer(copy, device, dtype), batch, "result"))
        for actual, given, where in pairs:
            expect(isinstance(actual, Tensor), f"`{where}` is {describe(actual)}; it should be a tensor.")
            wanted = dtype if given.is_floating_point() else given.dtype
            if _form(actual) != (wanted, device):
                # The container is the cause if the same tensor is handled well in a flat dict, or by itself.
                is_skipped = _form(actual) == _form(given) and _works_elsewhere(answer, given, device, dtype, wanted)
                fail(
                    f"`{where}` was {given.dtype} on {given.device}. Now it is {actual.dtype} on {actual.device}; "
                    f"it should be {wanted} on {device}.",
                    _mistake(actual, given, dtype, is_skipped and where != "result"),
                )
            if device == home:
                _expect_values(actual, given, dtype, where)
        forms = [[_form(leaf) for leaf in tree_leaves(one)] for one in (copy, batch)]
        advice = INPUT_CHANGED.because("The caller still has that batch. Put the results into new containers.")
        expect(forms[0] == forms[1], "After the call, `batch` itself no longer holds its old tensors.", advice)


def _expect_values(actual: Tensor, given: Tensor, dtype: torch.dtype, where: str) -> None:
    right = given.to(actual.dtype)
    if matches(actual, right, 0):
        return
    mistake = VALUES_ALTERED
    if not given.is_floating_point() and matches(actual, given.to(dtype).to(given.dtype), 0):
        mistake = IDS_MADE_FLOAT
    elif given.dtype == torch.float64 and matches(actual, given.float().to(dtype), 0):
        mistake = PRECISION_LOST
    expect_close(
        actual, right, f"`{where}`", tolerance=0, mistakes={mistake: actual} if actual.shape == right.shape else {}
    )


def _works_elsewhere(
    answer: Answer, tensor: Tensor, device: torch.device, dtype: torch.dtype, wanted: torch.dtype
) -> bool:
    for batch in (deepcopy(tensor), {"x": deepcopy(tensor)}):
        try:
            if [_form(leaf) for leaf in tree_leaves(answer(batch, device, dtype))] == [(wanted, device)]:
                return True
        except (AttributeError, TypeError):
            continue
    return False


@move_batch.case("a floating-point tensor gets the device and the dtype, in a dict or by itself")
def floats(answer: Answer, draw: Draw) -> None:
    _expect_moved(answer, {"x": draw.normal(2, 3), "y": draw.normal(2)}, torch.bfloat16, draw.device)
    _expect_moved(answer, draw.normal(3), torch.bfloat16, draw.device)


@move_batch.case("integers and bools move, and keep their dtype and their values")
def integers(answer: Answer, draw: Draw) -> None:
    ids = 257 + draw.integers(*draw.sizes(2), below=50000)
    batch = {"x": draw.normal(2), "ids": ids, "mask": ids % 2 == 0, "lengths": ids.int(), "pixels": ids.byte()}
    batch |= {"sound": ids.short(), "signs": ids.char(), "hashes": -(2**60) - ids, "count": ids[0, 0], "none": ids[:0]}
    _expect_moved(answer, batch, torch.bfloat16, draw.device)
    _expect_moved(answer, ids.cpu().to(torch.uint16), torch.float32, torch.device("cpu"))


@move_batch.case("every floating-point dtype is converted to the one that is asked for")
def any_precision(answer: Answer, draw: Draw) -> None:
    edges = torch.tensor([1e-20, -1e20, 0.0, math.inf, -math.inf, math.nan])
    for dtype in (torch.float16, torch.float32, torch.float64, torch.bfloat16):
        batch = {"single": draw.normal(), "half": draw.normal(2).half(), "brain": draw.normal(3).bfloat16()}
        batch["double"] = draw.normal(3, 2, dtype=torch.float64) / 3
        batch |= {"edges": edges, "whole": torch.arange(2.0), "trained": nn.Parameter(draw.normal(1, 1))}
        home = draw.device_for(torch.float64)
        _expect_moved(answer, {name: tensor.to(home) for name, tensor in batch.items()}, dtype, home)


@move_batch.case("dicts, lists and tuples keep their type, at any depth")
def nested(answer: Answer, draw: Draw) -> None:
    deep = {"list": [draw.normal(2), (draw.normal(1), {7: [[draw.normal(0), draw.integers(2, below=9)]]})]}
    empty: list[Any] = [{"a": [], "b": (), "c": {}}, []]
    deeper: Any = draw.normal(1)
    for _ in range(8):
        deeper = [({"x": deeper},)]
    for batch in [[draw.normal(2), draw.normal(3)], (draw.normal(2),), deep, *empty, (), {}, deeper]:
        _expect_moved(answer, batch, torch.float16, draw.device)


@move_batch.case("strings, numbers and None stay as they are")
def other_values(answer: Answer, draw: Draw) -> None:
    others = {"name": "fox", "count": draw.integer(2, 9), "weight": 0.1, "label": None, "flag": False}
    _expect_moved(answer, {"x": draw.normal(2), **others}, torch.bfloat16, draw.device)
    _expect_moved(answer, [draw.normal(2), *others.values()], torch.bfloat16, draw.device)


@move_batch.case("each item is handled by itself, wherever it stands and however often")
def any_order(answer: Answer, draw: Draw) -> None:
    x, ids = draw.normal(2), draw.integers(2, below=9)
    pair = [x, ids]
    firsts: list[Any] = ["fox", 0, 0.5, None, ids, []]
    rows: list[Any] = [[first, x] for first in firsts]
    rows += [["", "a"], [1, 2], [0.1, 0.2], [ids, x, x, x, ids], [pair, pair]]
    _expect_moved(answer, [*rows, *map(tuple, rows)], torch.float16, draw.device)
    _expect_moved(answer, {"text": "", 0: 0, "_x": x, (1, 2): ids, None: pair}, torch.float16, draw.device)

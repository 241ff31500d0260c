"""Says what pattern a difference has. Each sentence is tested on every value, and none names a cause."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from autograder.checking.compare import difference
from autograder.checking.verdict import Comparison


@dataclass(frozen=True)
class Pattern:
    """`factor` is set if one of the two results is that many times the other, and it is a whole number."""

    text: str
    factor: int = 0


@dataclass(frozen=True)
class _Pair:
    """`yours` and `right` are changes if the comparison has a start. `noise` is what rounding may add to them."""

    name: str
    yours: Tensor
    right: Tensor
    noise: float
    is_right: bool

    def same(self, first: Tensor, second: Tensor) -> bool:
        if first.shape != second.shape or not first.numel():
            return False
        scale = float(second.abs().nan_to_num(0, 0, 0).max())
        return torch.allclose(first, second, rtol=1e-4, atol=1e-5 * scale + self.noise)


def _numbers(value: object) -> Tensor | None:
    if isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_meta or value.is_complex()):
        return value.detach().cpu().double()
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return torch.tensor(float(value), dtype=torch.float64) if is_number else None  # type: ignore[arg-type]


def _pairs(actual: object, expected: object, start: object, name: str, tolerance: float | None) -> Iterator[_Pair]:
    """Raises LookupError if the two differ in more than their numbers and shapes."""
    if isinstance(expected, Mapping) and isinstance(actual, Mapping) and set(actual) == set(expected):
        for key in expected:
            before = start.get(key) if isinstance(start, Mapping) else None
            yield from _pairs(actual[key], expected[key], before, f"`{key}`{name and f' in {name}'}", tolerance)
    elif isinstance(expected, list | tuple) and isinstance(actual, list | tuple) and len(actual) == len(expected):
        for i, (one, wanted) in enumerate(zip(actual, expected, strict=True)):
            before = start[i] if isinstance(start, list | tuple) else None
            yield from _pairs(one, wanted, before, f"item {i}{name and f' of {name}'}", tolerance)
    else:
        is_right = difference(actual, expected, "", tolerance) is None
        yours, right, before = _numbers(actual), _numbers(expected), _numbers(start)
        if yours is None or right is None:
            if not is_right:
                raise LookupError
        elif start is None:
            yield _Pair(name, yours, right, 0.0, is_right)
        elif before is None or yours.shape != before.shape:
            raise LookupError
        elif before.numel():
            yield _Pair(name, yours - before, right - before, 3e-7 * float(before.abs().max()), is_right)


def _listed(pairs: list[_Pair]) -> str:
    names = [pair.name for pair in pairs]
    names = names if len(names) <= 4 else [*names[:3], f"{len(names) - 3} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _scaled(pair: _Pair, each: str) -> Pattern | None:
    yours, right = pair.yours, pair.right
    if yours.shape != right.shape or not (right.any() and yours.any()):
        return None
    factor = float((yours * right).sum() / right.square().sum())
    if not (math.isfinite(factor) and factor and pair.same(yours, factor * right)):
        return None
    larger = max(abs(factor), 1 / abs(factor))
    whole = round(larger) if larger < 1000 and abs(larger - round(larger)) < 2e-4 * larger else 0
    if whole == 1:
        return Pattern(f"{each} has the right size but the wrong sign.") if factor < 0 else None
    if not whole and right[right != 0].unique().numel() < 3:
        return None  # One number is always some multiple of another.
    times = f"{'-' * (factor < 0)}1/{whole} of" if whole and abs(factor) < 1 else f"{factor:.4g} times"
    return Pattern(f"{each} is {times} what it should be.", whole)


def _other_shape(pair: _Pair) -> str:
    yours, right, same = pair.yours, pair.right, pair.same
    if yours.dim() > 1 and min(yours.shape[-2:]) > 1 and same(yours.mT, right):
        return "It is the right result, transposed."
    if yours.numel() == right.numel():
        return "The values are right; only the shape is wrong." if same(yours.flatten(), right.flatten()) else ""
    for word, reduce in (("mean", torch.mean), ("sum", torch.sum)):
        for many, few, text in (
            (yours, right, f"The {word} of your values%s is the right result."),
            (right, yours, f"You have the {word} of the right values%s."),
        ):
            axes = [None] if few.numel() == 1 else list(range(many.dim()))
            for axis in axes if few.any() else []:
                if same(reduce(many, axis).squeeze(), few.squeeze()):
                    return text % ("" if axis is None else f" along axis {axis}")
    return ""


def _same_shape(pair: _Pair) -> str:
    yours, right, same = pair.yours, pair.right, pair.same
    if right.unique().numel() < 2:
        return ""
    gap = (yours - right).flatten()
    rows = [same(mine, wanted) for mine, wanted in zip(yours, right, strict=True)]
    row = "row" if yours.dim() > 1 else "value"
    tests = {
        "All your values are 0.": not yours.any(),
        "It is the right result, transposed.": yours.dim() > 1 and same(yours.mT, right),
        "You have the absolute values of the right result.": same(yours, right.abs()),
        "You have the right result with its negative values set to 0.": same(yours, right.relu()),
        "It would be right if your negative values were 0.": same(yours.relu(), right),
        f"Every value is {abs(gap[0]):.4g} too {'large' if gap[0] > 0 else 'small'}.": (
            len(gap) > 2 and same(yours - gap[0], right)
        ),
        f"Every {row} equals the first one, which is right.": same(yours, right[:1].expand_as(right)),
        "You have the right values in another order.": same(yours.flatten().sort()[0], right.flatten().sort()[0]),
        f"Only the first {row} (index 0 of the first axis) is right.": rows[0] and not any(rows[1:]),
        f"Only the last {row} along the first axis is right.": len(rows) > 2 and rows[-1] and not any(rows[:-1]),
        f"Only the last {row} along the first axis is wrong.": len(rows) > 2 and all(rows[:-1]) and not rows[-1],
    }
    return next((text for text, holds in tests.items() if holds), "")


def _joined(pairs: list[_Pair]) -> _Pair:
    yours, right = (torch.cat([getattr(pair, side).flatten() for pair in pairs]) for side in ("yours", "right"))
    return _Pair("", yours, right, max(pair.noise for pair in pairs), False)


def pattern_of(compared: Comparison) -> Pattern | None:
    try:
        pairs = list(_pairs(compared.actual, compared.expected, compared.start, "", compared.tolerance))
    except LookupError:
        return None
    wrong, right = [pair for pair in pairs if not pair.is_right], [pair for pair in pairs if pair.is_right]
    if not wrong or wrong[0].same(wrong[0].yours, wrong[0].right):
        return None  # The difference is finer than these tests, so any of them might seem to hold.
    rest = " The rest is right." if right else ""
    if all(pair.yours.shape == pair.right.shape for pair in wrong):
        where = f" in {_listed(wrong)}" if right else ""
        if compared.start is None:
            each = f"Every value{where}" if _joined(wrong).right.numel() > 1 else f"The value{where}"
        else:
            each = f"Every change{where}"
            if still := [pair for pair in wrong if not pair.yours.any()]:
                if not any(pair.yours.any() for pair in pairs):
                    return Pattern("Nothing moved at all.")
                return Pattern(f"These did not move: {_listed(still)}.{rest if len(still) == len(wrong) else ''}")
            if moved := [pair for pair in wrong if pair.name and not pair.right.any()]:
                return Pattern(f"These moved, and should not: {_listed(moved)}.")
        if scaled := _scaled(_joined(wrong), each):
            return Pattern(scaled.text + rest, scaled.factor)
    first = wrong[0]  # The one that the evidence shows.
    if first.name and (
        scaled := _scaled(first, f"In {first.name}, every {'value' if compared.start is None else 'change'}")
    ):
        return scaled
    if compared.start is None and (
        text := (_same_shape if first.yours.shape == first.right.shape else _other_shape)(first)
    ):
        return Pattern(text)
    if any(pair.right.any() for pair in right):
        return Pattern(
            f"Only these are wrong: {_listed(wrong)}." if len(wrong) <= 4 else f"These are right: {_listed(right)}."
        )
    return None

"""Finds the first difference between a result and what was expected, and puts it in words."""

import math
import reprlib
from collections.abc import Mapping
from numbers import Integral, Real

import numpy as np
import torch
from torch import Tensor

from autograder.checking.mistakes import WRONG_DEVICE, WRONG_DTYPE
from autograder.checking.pictures import side_by_side
from autograder.checking.verdict import Finding

# Relative tolerances. They allow another order of operations, or another device, and nothing more.
_TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_short = reprlib.Repr()
_short.maxlist = _short.maxtuple = 12
_short.maxstring = _short.maxother = 70


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if value is None or isinstance(value, bool):
        return str(value)
    if isinstance(value, str | int | float):
        return f"the {type(value).__name__} {_short.repr(value)}"
    name = type(value).__name__
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"


def wrong_kind(actual: object, wanted: str, what: str) -> Finding:
    advice = " Is a `return` missing?" if actual is None and "result" in what else ""
    return Finding(f"{sentence(what)} is {describe(actual)}; it should be {wanted}.{advice}")


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def difference(actual: object, expected: object, what: str, tolerance: float | None = None) -> Finding | None:
    """Compares tensors, numbers and other plain values, and dicts, lists and tuples of them."""
    if isinstance(expected, Tensor):
        if not isinstance(actual, Tensor):
            return wrong_kind(actual, describe(expected), what)
        return _tensors(actual, expected, what, tolerance)
    if isinstance(expected, Mapping):
        if not isinstance(actual, Mapping):
            return wrong_kind(actual, "a dict", what)
        return _mappings(actual, expected, what, tolerance)
    if isinstance(expected, list | tuple):
        if not isinstance(actual, list | tuple):
            return wrong_kind(actual, f"a {type(expected).__name__}", what)
        return _sequences(list(actual), list(expected), what, tolerance)
    if expected is None:
        return None if actual is None else wrong_kind(actual, "None", what)
    return _plain_values(actual, expected, what, tolerance)


def _plain_values(actual: object, expected: object, what: str, tolerance: float | None) -> Finding | None:
    if isinstance(expected, bool):
        if not isinstance(actual, bool | np.bool_):
            return wrong_kind(actual, f"the Python bool {expected}", what)
    elif isinstance(expected, float):
        if not isinstance(actual, Real) or isinstance(actual, bool):
            return wrong_kind(actual, "a Python float", what)
        pair = torch.tensor([float(actual), expected], dtype=torch.float64)
        return _tensors(pair[0], pair[1], what, _TOLERANCE[torch.float32] if tolerance is None else tolerance)
    elif not isinstance(actual, Integral if isinstance(expected, int) else type(expected)):
        return wrong_kind(actual, describe(expected), what)
    if actual == expected:
        return None
    return Finding(f"{sentence(what)} is {_short.repr(actual)}; it should be {_short.repr(expected)}.")


def _mappings(actual: Mapping, expected: Mapping, what: str, tolerance: float | None) -> Finding | None:
    missing = [key for key in expected if key not in actual]
    extra = [key for key in actual if key not in expected]
    if missing or extra:
        problems = [f"missing {_short.repr(missing)}"] if missing else []
        problems += [f"not expected {_short.repr(extra)}"] if extra else []
        return Finding(f"The keys of {what} are wrong: {'; '.join(problems)}.")
    found = (difference(actual[key], expected[key], f"`{key}` in {what}", tolerance) for key in expected)
    return next(filter(None, found), None)


def _sequences(actual: list, expected: list, what: str, tolerance: float | None) -> Finding | None:
    pairs = enumerate(zip(actual, expected, strict=False))
    first = next(filter(None, (difference(a, e, f"item {i} of {what}", tolerance) for i, (a, e) in pairs)), None)
    if not first and len(actual) == len(expected):
        return None
    if all(isinstance(item, str | int) for item in actual + expected):
        return Finding(f"{sentence(what)} is {_short.repr(actual)}; it should be {_short.repr(expected)}.")
    if len(actual) != len(expected):
        return Finding(f"The length of {what} is {len(actual)}; it should be {len(expected)}.")
    return first


def _tensors(actual: Tensor, expected: Tensor, what: str, tolerance: float | None) -> Finding | None:
    if actual.layout != torch.strided or actual.is_meta or actual.is_complex():
        return Finding(f"{sentence(what)} is a sparse, meta or complex tensor; it should be an ordinary one.")
    if (actual.dtype, actual.device) == (expected.dtype, expected.device) and torch.equal(actual, expected):
        return None  # The usual case, and many times faster.
    yours, right = actual.detach().cpu(), expected.detach().cpu()
    if yours.shape != right.shape:
        text = f"{sentence(what)} has shape {tuple(yours.shape)}; it should have shape {tuple(right.shape)}."
        return Finding(text, picture=side_by_side(yours, right, what))
    wrong = ~_close(yours, right, tolerance)
    if wrong.any():
        place = tuple(wrong.nonzero()[0].tolist())
        mine, theirs = _two_numbers(yours[place].item(), right[place].item())
        text = f"{sentence(what)} is {mine}{f' at {list(place)}' if place else ''}; it should be {theirs}."
        if yours.numel() > 1:
            text += f" Values that differ: {int(wrong.sum())} of {yours.numel()}."
        return Finding(text, picture=side_by_side(yours, right, what, wrong))
    if actual.dtype != expected.dtype:
        return Finding(f"{sentence(what)} has dtype {actual.dtype}; it should be {expected.dtype}.", WRONG_DTYPE)
    if actual.device != expected.device:
        return Finding(f"{sentence(what)} is on {actual.device}; it should be on {expected.device}.", WRONG_DEVICE)
    return None


def _close(yours: Tensor, right: Tensor, tolerance: float | None) -> Tensor:
    if not (yours.is_floating_point() or right.is_floating_point()):
        return yours == right
    if tolerance is None:
        # The looser of the two, so that right values in the wrong dtype are reported as just that.
        tolerance = max(_TOLERANCE.get(yours.dtype, 0.0), _TOLERANCE.get(right.dtype, 0.0))
    # NaN matches only where NaN is expected.
    return torch.isclose(yours.double(), right.double(), rtol=tolerance, atol=tolerance / 10, equal_nan=True)


def _two_numbers(first: float, second: float) -> tuple[str, str]:
    """Both numbers, with enough digits to tell them apart."""
    if isinstance(first, int) and isinstance(second, int):
        return str(first), str(second)
    for digits in (4, 6, 9, 17):
        texts = f"{first:.{digits}g}", f"{second:.{digits}g}"
        if texts[0] != texts[1] or math.isnan(first):
            break
    return texts

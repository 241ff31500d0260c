"""Asks whether one sample's output depends on another sample.

The operations of one real forward pass are run again on copies, with one sample changed. No code of the user's runs.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from autograder.diagnosis.events import Mixed
from autograder.diagnosis.places import Place, here
from autograder.diagnosis.pytorch.scene import Operation

_MAX_OPERATIONS, _MAX_VALUES = 3000, 2**26
# BatchNorm mixes the samples on purpose, and both would change what they are given.
_PASSED_THROUGH = {"batch_norm", "dropout", "dropout1d", "dropout2d", "dropout3d"}
_NOT_RUN = {"register_hook", "retain_grad", "requires_grad", "repr", "format"}


class Recording(list[Operation]):
    """It gives up on a pass that is too large to hold twice more."""

    def __init__(self) -> None:
        self.places: list[Place] = []
        self.values = 0

    def append(self, operation: Operation) -> None:
        self.values += output.numel() if (output := operation.output) is not None else 0
        if self.values > _MAX_VALUES or len(self) > _MAX_OPERATIONS:
            self.values = _MAX_VALUES + 1
            self.clear()
        elif operation.name not in _NOT_RUN:
            super().append(operation)
            self.places.append(here())


def can_probe(args: tuple) -> bool:
    return bool(args) and type(args[0]) is Tensor and args[0].dim() >= 2 and len(args[0]) >= 3 and not args[0].is_meta


def _tensors(value: Any) -> list[Tensor]:
    return [one for one in tree_leaves(value) if isinstance(one, Tensor)]


def _replay(recording: Recording, inputs: dict[int, Tensor]) -> tuple[dict[int, Tensor], list[list[Tensor]]]:
    """The last value for each tensor that depends on the inputs, and what each operation gave."""
    values, results = dict(inputs), []  # type: ignore[var-annotated]

    def copy(tensor: Tensor) -> Tensor:
        return values.get(id(tensor), tensor).detach().clone()

    for operation in recording:
        if not any(id(tensor) in values for tensor in _tensors((operation.args, operation.kwargs))):
            results.append([])
            continue
        # Copies of everything, since any operation may write into an argument.
        args, kwargs = tree_map_only(Tensor, copy, (operation.args, operation.kwargs))
        kwargs.pop("generator", None)
        if operation.name == "view":  # A copy may have another layout.
            result = (
                args[0].view(args[1]) if isinstance(args[1], torch.dtype) else args[0].reshape(operation.result.shape)
            )
        else:
            result = args[0] if operation.name in _PASSED_THROUGH else operation.function(*args, **kwargs)
        originals, made = (
            (_tensors(operation.args[0]), [args[0]])
            if operation.name == "setitem"
            else (_tensors(operation.result), _tensors(result))
        )
        values |= {id(original): one for original, one in zip(originals, made, strict=True)}
        results.append(made)
    return values, results


def _is_confined(before: Tensor, after: Tensor, sample: int, count: int) -> bool:
    """Whether all that differs lies in that sample's share of some axis."""
    differs = ~torch.isclose(before.float(), after.float(), rtol=1e-3, atol=1e-5, equal_nan=True)
    if not differs.any():
        return True
    for axis, size in enumerate(differs.shape):
        if size % count == 0:
            places = differs.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten()
            if (places // (size // count) == sample).all() or (places % count == sample).all():
                return True
    return False


def _mixers(recording: Recording, args: tuple, output: Tensor, axis: int) -> Iterator[Mixed | None]:
    """Nothing if the samples along `axis` stay apart. None if they mix, but no operation can be blamed."""
    count = args[0].shape[axis]
    sample = count - 2 if count > 3 else 1
    given = [one for one in args if isinstance(one, Tensor) and one.shape[axis : axis + 1] == (count,)]
    changed = {id(one): one.detach().clone() for one in given}
    for one in changed.values():
        one.select(axis, sample).copy_(one.select(axis, 0))
    runs = []
    for inputs in ({id(one): one.detach() for one in given}, changed):
        with torch.random.fork_rng([output.device] if output.is_cuda else []):
            runs.append(_replay(recording, inputs))
    (first, before), (second, after) = runs
    if id(output) not in first or _is_confined(first[id(output)], second[id(output)], sample, count):
        return
    for operation, place, ones, others in zip(recording, recording.places, before, after, strict=True):
        if not all(_is_confined(one, other, sample, count) for one, other in zip(ones, others, strict=True)):
            yield Mixed(place, operation.name, tuple(operation.tensors[0].shape), tuple(ones[0].shape))
            return
    yield None


def probe(recording: Recording, args: tuple, output: Tensor) -> Mixed | None:
    if not recording or output.shape[:1] != args[0].shape[:1] or not (output.is_cpu or output.is_cuda):
        return None
    try:
        with torch.no_grad():
            found = list(_mixers(recording, args, output, 0))
            # With time as the first axis, the samples lie along the second.
            is_batch = (
                found
                and args[0].shape[1] > 1
                and args[0].shape[1] in output.shape[:2]
                and not list(_mixers(recording, args, output, 1))
            )
    except (RuntimeError, ValueError, IndexError, TypeError):  # A shape or an index depended on the changed values.
        return None
    return found[0] if found and not is_batch else None

"""What is remembered about tensors and optimizers. Nothing here keeps one alive, and nothing is stored on one."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from autograder.diagnosis.places import Place

T = TypeVar("T")


class ById(dict[int, T], Generic[T]):
    """By an object's id, for as long as it lives. `retire` gets what was known of one that has gone."""

    def __init__(self, retire: Callable[[T], None] | None = None) -> None:
        self._retire, self._references = retire, {}  # type: ignore[var-annotated]

    def put(self, key: object, value: T) -> T:
        if id(key) not in self._references:
            self._references[id(key)] = weakref.KeyedRef(key, self._gone, id(key))
        self[id(key)] = value
        return value

    def _gone(self, reference: Any) -> None:
        del self._references[reference.key]
        if (value := self.pop(reference.key, None)) is not None and self._retire:
            self._retire(value)

    def alive(self) -> list[tuple[Any, T]]:
        pairs = [(self._references[key](), value) for key, value in list(self.items()) if key in self._references]
        return [pair for pair in pairs if pair[0] is not None]


@dataclass(eq=False)
class Backward:
    """One backward pass. `positions` says how late in the forward pass each leaf was used, by its record's id.

    `nodes` are the sequence numbers in its graph. `served` are the positions of what optimizers have since updated.
    `stores` is false for `autograd.grad`, which leaves `.grad` alone.
    """

    path: tuple[Place, ...]
    is_scaled: bool = False
    positions: dict[int, int] = field(default_factory=dict)
    nodes: set[int] = field(default_factory=set)
    served: dict[int, int] = field(default_factory=dict)
    stores: bool = True
    factor: float | None = None
    samples: int = 0

    @property
    def place(self) -> Place:
        return self.path[0]


@dataclass(eq=False)
class Leaf:
    """A parameter, or another tensor that gets gradients. `sources` are the passes that made its gradient.

    `applied` says that an update has used that gradient, and `stale` that more was added to it afterwards.
    `dropped` is the last pass whose gradient was cleared unused.
    `cut_off_at` is a checkpoint that left it out of the graph.
    """

    name: str
    is_parameter: bool
    made: Place = Place()
    made_after: int = 0
    why_alone: str = ""
    is_fixed: bool = False
    ran: Place | None = None
    ran_with_gradients: bool = False
    cut_off_at: Place | None = None
    trains: bool = False
    holder: "Held | None" = None
    gradients: int = 0
    first: Place = Place()
    last: Place = Place()
    has_moved: bool = False
    mark: tuple[int, float] | None = None
    gradient: tuple[weakref.ref, int] | None = None
    sources: list[Backward] = field(default_factory=list)
    applied: "Held | bool" = False
    stale: bool = False
    is_edited: bool = False
    is_scaled: bool = False
    clipped: Place | None = None
    dropped: Backward | None = None
    version: int = 0
    stepped_by: "Held | None" = None
    after_step: int = -1

    def forget_gradient(self) -> None:
        self.sources, self.gradient, self.clipped = [], None, None
        self.applied = self.stale = self.is_edited = self.is_scaled = False

    def note_gradient(self, tensor: Tensor) -> None:
        gradient = tensor.grad
        self.gradient = None if gradient is None else (weakref.ref(gradient), gradient._version)

    def moved_by_hand(self, tensor: Tensor) -> bool:
        """Since the last call. A write through `.data` leaves the version as it was, so the values are summed too."""
        can_sum = tensor.is_cpu or self.gradients < 20  # On a GPU, reading a sum makes the program wait.
        total = (
            float(tensor.detach().sum(dtype=torch.float64).nan_to_num()) if can_sum and not tensor.is_complex() else 0.0
        )
        before, self.mark = self.mark, (tensor._version, total)
        moved = before is not None and (before[0] != self.mark[0] or (can_sum and before[1] != total))
        self.has_moved |= moved
        return moved


@dataclass(eq=False)
class Held:
    """An optimizer. `tries` also counts a step that is under way, and `skipped` those that a GradScaler left out."""

    place: Place
    number: int
    leaves: list[Leaf] = field(default_factory=list)
    steps: int = 0
    tries: int = 0
    skipped: int = 0
    total: float | None = None
    twice: str = ""
    has_state: bool = False
    trained: frozenset[int] = frozenset()
    top_rate: float = 0.0
    dead: int = 0

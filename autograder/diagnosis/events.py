"""What watchers see, as plain data. Equal events are counted and not kept, so a long run takes no more memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from autograder.diagnosis.places import Place

_MAX_EVENTS = 5000
E = TypeVar("E", bound="Event")
Ending = Literal["finished", "steps", "interrupted", "crashed", "not_run"]


@dataclass(frozen=True)
class Event:
    place: Place


@dataclass
class Seen:
    """How often, and in which update first."""

    count: int
    first: int


@dataclass
class Log:
    updates: int = 0
    backwards: int = 0
    ending: Ending = "finished"
    not_checked: dict[str, None] = field(default_factory=dict)
    _events: dict[Event, Seen] = field(default_factory=dict)

    def add(self, event: Event, count: int = 1) -> None:
        if seen := self._events.get(event):
            seen.count += count
        elif len(self._events) < _MAX_EVENTS:
            self._events[event] = Seen(count, self.updates + 1)
        else:
            self.cannot_check(f"What came after {_MAX_EVENTS} different events.")

    def of(self, kind: type[E]) -> Iterator[tuple[E, Seen]]:
        return ((event, seen) for event, seen in self._events.items() if isinstance(event, kind))

    def cannot_check(self, what: str) -> None:
        self.not_checked[what] = None


@dataclass(frozen=True)
class Update(Event):
    """One step, and what was in the gradients that it used. `place` is the last backward pass, or the step.

    `stale` names a parameter whose gradient had been applied before. `leaked` names one that also had the gradient of
    the loss at `other`, which was for another optimizer. `frozen` names one that moved. `again` says that another
    optimizer had just applied the same gradient. `cleared_at` says where gradients were thrown away unused.
    """

    step: Place = Place()
    is_empty: bool = False
    by_hand: bool = False
    stale: str = ""
    leaked: str = ""
    other: Place | None = None
    frozen: str = ""
    again: str = ""
    cleared_at: Place | None = None
    is_scaled: bool = False


@dataclass(frozen=True)
class Window(Event):
    """An update from several backward passes over mean losses. `total` is the sum of their factors."""

    size: int
    total: float
    ignores_sizes: bool


@dataclass(frozen=True)
class Clip(Event):
    found: Literal["fresh", "scaled", "applied", "nothing", "unfinished"]


@dataclass(frozen=True)
class NeverScaled(Event):
    """A GradScaler divided gradients that it had not multiplied."""


@dataclass(frozen=True)
class GraphKept(Event):
    how: Literal["summed", "stored", "hooked", "grows"]


@dataclass(frozen=True)
class DeadTerm(Event):
    """What was cut from the graph here, by `operation`, was then added to a loss.

    `feeds_others` says that it first went through layers, which that loss does not train.
    """

    operation: str
    feeds_others: bool = False


@dataclass(frozen=True)
class OptimizerSummary(Event):
    """`waited` counts the backward passes for parameters that nothing ever moved, and `backward` is the first of them.

    `twice` names a parameter that it holds twice. `absent` counts those that it holds and that never ran.
    """

    steps: int
    waited: int = 0
    backward: Place = Place()
    twice: str = ""
    absent: int = 0


@dataclass(frozen=True)
class Rebuilt(Event):
    """An optimizer with no state took over from one that had been made here too, and had made `after` steps."""

    after: int


@dataclass(frozen=True)
class Untrained(Event):
    """A parameter, made at `place`, that got gradients and never moved. `optimizer` is the one that was at work."""

    name: str
    why: Literal["unregistered", "made in forward", "left out", "plain tensor"]
    optimizer: Place
    is_newer: bool = False


@dataclass(frozen=True)
class Starved(Event):
    """A parameter that ran and is in an optimizer, and never got a gradient. `operation` cut its graph at `place`."""

    name: str
    operation: str


@dataclass(frozen=True)
class FlagIgnored(Event):
    attribute: str
    value: bool
    name: str


@dataclass(frozen=True)
class Aliased(Event):
    """A snapshot that shares the model's memory was used, after the model had been trained further."""

    use: Literal["restored", "loaded elsewhere", "saved"]


@dataclass(frozen=True)
class Load(Event):
    """`model` tells models apart. `matched` counts the entries that came from elsewhere and found their place."""

    model: int
    matched: int
    unexpected: str = ""
    missing: str = ""


@dataclass(frozen=True)
class Ran(Event):
    """A model with Dropout or BatchNorm ran, and its output was `used` for training or for a figure.

    `switched` is where its mode was last set, and `validated` says that it had run without gradients since.
    """

    model: str
    layer: str
    training: bool
    used: Literal["update", "figure"]
    switched: Place | None = None
    validated: bool = False


@dataclass(frozen=True)
class DropoutForced(Event):
    """Dropout was applied by a function, in a module that is in eval mode."""


@dataclass(frozen=True)
class Drift(Event):
    layer: str


@dataclass(frozen=True)
class AllPairs(Event):
    """A column and a vector made a square, which was only averaged. `is_target` says that one had no gradient."""

    size: int
    in_loss: bool
    is_target: bool


@dataclass(frozen=True)
class Normalised(Event):
    """What `first` made, along the axis `axis`, went into `then`. `classes` is the axis that `then` works along."""

    first: str
    then: str
    axis: int = 0
    classes: int = 0


@dataclass(frozen=True)
class Mixed(Event):
    """When one sample was changed, the output of others changed. `operation` was the first to mix them."""

    operation: str
    before: tuple[int, ...]
    after: tuple[int, ...]


@dataclass(frozen=True)
class Schedule(Event):
    """`horizon` is the number of steps that it was built for, or 0. `early` counts its steps before the first update.

    `dead` counts the updates at under a thousandth of the highest rate so far.
    """

    kind: str
    steps: int
    updates: int
    horizon: int = 0
    early: int = 0
    dead: int = 0
    is_rising: bool = False
    is_orphan: bool = False


@dataclass(frozen=True)
class NotFinite(Event):
    operation: str
    direction: Literal["forward", "backward"]
    reached: str


@dataclass(frozen=True)
class BackwardInAutocast(Event):
    pass


@dataclass(frozen=True)
class OldCopy(Event):
    """A pass used the 16-bit copy that `autocast` had made of a weight before the step at `place`."""

    name: str


@dataclass(frozen=True)
class Rounding(Event):
    """A step on 16-bit weights. This `share` of those with a gradient did not move."""

    dtype: str
    share: float


@dataclass(frozen=True)
class SecondRun(Event):
    """In the backward pass, a checkpoint did not repeat its first run."""

    differs_in: Literal["randomness", "layers"]


@dataclass(frozen=True)
class Flattened(Event):
    """A parameter that comes before this `operation`, whose slope is 0, got a gradient of only zeros."""

    name: str
    operation: str


@dataclass(frozen=True)
class DeadProduct(Event):
    """Both factors of a product need gradients, and both were all zeros in each of the first `updates`."""

    updates: int


@dataclass(frozen=True)
class Exchange(Event):
    """An update of a model in DDP. Its gradients were averaged as they should be, not at all, or inside `no_sync`."""

    how: Literal["averaged", "bypassed", "switched off", "in no_sync"]


@dataclass(frozen=True)
class SameOrder(Event):
    """A `DistributedSampler` that shuffles was trained on again with the same `epoch`."""

    epoch: int


@dataclass(frozen=True)
class TokenTargets(Event):
    """The targets of a loss were the model's own ids, `shifts` places on. `padding` is an id that only ends rows."""

    shifts: frozenset[int]
    padding: int | None


@dataclass(frozen=True)
class HooksAlive(Event):
    """This many hooks from one line are on one module or tensor."""

    count: int


@dataclass(frozen=True)
class TapeGradient(Event):
    """`tape.gradient` was asked for a model's variable. `ran` is how its layer had been called."""

    name: str
    is_none: bool
    ran: Literal["on the tape", "off the tape", "never"]
    call: Place | None = None


@dataclass(frozen=True)
class TapeCall(Event):
    """A model whose gradients were then taken. `idle` names a Dropout or BatchNorm, if none ran in training mode."""

    idle: str
    flag: bool | None
    has_penalties: bool
    read_penalties: bool


@dataclass(frozen=True)
class TapeConstant(Event):
    """A computed number that the tape does not follow was added to one that it does."""


@dataclass(frozen=True)
class TapeLoss(Event):
    given: Literal["logits", "probabilities"]
    from_logits: bool


@dataclass(frozen=True)
class ScoredInTraining(Event):
    """The output of a call with `training=True`, and with no tape open, went into a loss or a metric."""


@dataclass(frozen=True)
class MetricUse(Event):
    name: str
    reads: int
    resets: int

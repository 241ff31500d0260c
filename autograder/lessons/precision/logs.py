"""A loop that logs its mean loss, and lets the device run ahead in between."""

import gc
import math
import weakref
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    OneOf,
    expect,
    expect_close,
    expect_follows_device,
    expect_type,
    fail,
    new_exercise,
)
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import INPUT_CHANGED
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import BATCHES_LEFT_OUT
from autograder.lessons.precision.mistakes import GRAPH_KEPT, ROUNDED_TOO_EARLY, expect_autograd_in_step, expect_nothing

READ_EVERY_STEP = Mistake(
    "read-before-log",
    "You read a value back from the device when no log is due.",
    "Python must then wait for the GPU. Add up the losses as tensors on their device, and read only the total.",
)
LAST_LOG_LOST = Mistake(
    "last-log-lost",
    "The steps that are left over at the end are not logged.",
    "A log is also due after the last batch, if there are losses since the last log. Test their count: their total "
    "may be 0.",
)
EXTRA_LOG = Mistake(
    "log-with-no-steps",
    "You log at the end although no steps are left over.",
    "Log the rest only if there is at least one loss since the last log.",
)
LOGS_MISTIMED = Mistake(
    "logs-mistimed",
    "The logs do not come after the right steps.",
    "The first log comes just after step number `every`. `enumerate` counts from 0, unless you give it `start=1`.",
)
DONE_MISCOUNTED = Mistake(
    "done-miscounted",
    "`done` is not the number of steps so far.",
    "After the first step it is 1, and it goes on counting after a log.",
)
NOT_RESET = Mistake(
    "total-not-reset",
    "Your mean includes losses from before the last log.",
    "Start the total and its count again after each log.",
)
LAST_MEAN_TOO_SMALL = Mistake(
    "leftover-divided-by-every",
    "The total of the last, shorter stretch is divided by `every`.",
    "Divide by the number of losses that are in the total.",
)
DIVIDED_BY_DONE = Mistake(
    "divided-by-all-steps",
    "The total since the last log is divided by the number of all the steps so far.",
    "Start the count again together with the total.",
)
LATEST_LOSS = Mistake(
    "latest-loss-logged",
    "You log the latest loss, and not the mean.",
    "One batch's loss is noisy. Add up all the losses since the last log.",
)
BAD_LOSS_HIDDEN = Mistake(
    "bad-loss-hidden",
    "A loss that is NaN or infinite does not show in its mean.",
    "The log is where you find out that training has failed. Count every loss as it is.",
)
OLD_TOTAL_COSTS_DIGITS = Mistake(
    "old-total-costs-digits",
    "Large losses from before the last log make a later mean wrong.",
    "Beside a large total, float32 rounds a small loss away. Start from 0 after each log.",
)

train_and_log = new_exercise(
    "train_and_log",
    errors={
        shared.NOTHING_SELECTED.because(
            "`batches` may be empty, and the last step may have been logged already. Log only if a loss is waiting."
        ): "ZeroDivisionError|expects a non-empty TensorList|IndexError: list index out of range"
    },
    hints=[
        "Keep a total and a count of the losses since the last log. Start both again after each log.",
        "Before a loss goes into the total, take its graph away and convert it to float32. Neither reads a value.",
        "A total that starts as the Python number 0.0 becomes a tensor on the device of the first loss that you add. "
        "Call `.item()` only in the line that logs.",
    ],
)

_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__contains__"}
_READS |= {f"__{name}__" for name in ("bool", "float", "int", "index", "complex", "format", "repr")}


class _Reads(TorchFunctionMode):
    """Calls `note` with the name of each operation that takes a value from `device` to Python or to the CPU."""

    def __init__(self, device: torch.device, note: Callable[[str], None]) -> None:
        super().__init__()
        self.device, self.note = device, note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not any(isinstance(one, Tensor) and one.device == self.device for one in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        from_list = name in ("tensor", "as_tensor") and args and isinstance(args[0], list | tuple)
        if name in _READS or from_list or (name in ("__setitem__", "copy_") and args[0].is_cpu):
            self.note(name)
        result = func(*args, **kwargs)
        if name in ("cpu", "to", "type", "type_as", "tensor", "as_tensor") and getattr(result, "is_cpu", False):
            self.note(name)
        return result


class _Marker:
    """Lives just as long as the graph that holds it."""


class _Loop:
    """If `is_plain`, every batch is the same object, and the losses have no graph."""

    def __init__(self, losses: Tensor, every: int, is_plain: bool = False) -> None:
        self.values, self.every, self.is_plain = losses.tolist(), every, is_plain
        self.losses = list(losses)
        self.due = sorted({*range(every, len(losses) + 1, every), len(losses)} - {0})
        self.given = f"There are {len(losses)} batches, and `every` is {every}."
        self.steps = 0
        self.graphs: list[weakref.ref] = []
        self.logs: list[tuple[int, Any, Any]] = []  # The steps so far, and then the two arguments.

    def run(self, answer: Answer) -> object:
        count = len(self.losses)
        batches = [torch.tensor(0)] * count if self.is_plain else list(torch.arange(count))
        result = answer(self.step, given := batches.copy(), self.every, self.log)
        is_same = list(map(id, given)) == list(map(id, batches))
        expect(is_same, "`batches` no longer holds the same items in the same order.", INPUT_CHANGED)
        return result

    def step(self, batch: Tensor) -> Tensor:
        place = int(expect_type(batch, Tensor, "the argument of `step`"))
        if self.is_plain and self.steps < len(self.losses):
            self.steps += 1
            return self.losses[self.steps - 1].clone()
        expect(place >= self.steps, f"`step` got batch {place} a second time.")
        expect(place == self.steps, f"`step` got batch {place} before batch {self.steps}.")
        expect_autograd_in_step()
        if self._old_graphs():
            gc.collect(1)
            advice = GRAPH_KEPT.because("A total or a list holds the graph of each loss in it. Use `.detach()` first.")
            expect(not self._old_graphs(), f"Step {place + 1} starts while an older loss still has its graph.", advice)
        loss, marker = self.losses[place].detach().requires_grad_().clone(), _Marker()
        assert loss.grad_fn
        loss.grad_fn.metadata["marker"] = marker
        self.graphs.append(weakref.ref(marker))
        self.steps += 1
        return loss

    def _old_graphs(self) -> bool:
        return any(graph() for graph in self.graphs[:-1])

    def log(self, done: object, mean: object) -> None:
        self.logs.append((self.steps, done, mean))

    def note_read(self, name: str) -> None:
        evidence = f"{self.given} After step {self.steps}, your code used `{name}` on a tensor on the device."
        expect(self.steps in self.due, evidence, READ_EVERY_STEP)

    def expect_logs(self, answer: Answer, is_right_in_float32: bool = False) -> None:
        result = self.run(answer)
        advice = BATCHES_LEFT_OUT.because("Every batch gets a step, also those that are left over at the end.")
        expect(self.steps == len(self.values), f"{self.given} You made {self.steps} steps.", advice)
        self._expect_timing()
        for steps, done, mean in self.logs:
            advice = shared.RESULT_IS_TENSOR.because("`log` wants plain numbers. Use `.item()` when a log is due.")
            expect(not isinstance(mean, Tensor), "`mean` is a tensor.", advice)
            miscounted = {DONE_MISCOUNTED: done} if isinstance(done, int) else {}
            expect_close(done, steps, f"`done` after step {steps}", mistakes=miscounted)
            expect_type(mean, float, "`mean`")
        found, stretches = [mean for *_, mean in self.logs], [self.values[a:b] for a, b in pairwise([0, *self.due])]
        right = self._allowing_for_bad_losses(found, _means(stretches))
        so_far = [self.values[:end] for end in self.due]
        mistakes = {
            NOT_RESET: OneOf(_means(so_far), [sum(a) / len(b) for a, b in zip(so_far, stretches, strict=True)]),
            shared.SUM_NOT_MEAN.because("Divide the total by the number of losses in it."): list(map(sum, stretches)),
            LAST_MEAN_TOO_SMALL: [sum(one) / self.every for one in stretches],
            DIVIDED_BY_DONE: [sum(one) / end for one, end in zip(stretches, self.due, strict=True)],
            LATEST_LOSS: [one[-1] for one in stretches],
            shared.RESULTS_ROUNDED: OneOf(*([round(one, digits) for one in right] for digits in range(1, 7))),
        }
        named = {ROUNDED_TOO_EARLY: found} if is_right_in_float32 else mistakes
        expect_close(found, right, "the logged means", tolerance=1e-5, given=self.given, mistakes=named)
        for mean, exact, stretch in zip(found, right, stretches, strict=True):
            if abs(mean - exact) > 1e-5 * max(map(abs, stretch)):  # Small means are below the tolerance above.
                is_rounded = mean in [round(exact, digits) for digits in range(13)]
                mistake = ROUNDED_TOO_EARLY if is_right_in_float32 else shared.RESULTS_ROUNDED if is_rounded else None
                fail(f"{self.given} You logged {mean:.7g}; it should be {exact:.7g}.", mistake)
        expect_nothing(result)

    def _allowing_for_bad_losses(self, found: list[float], right: list[float]) -> list[float]:
        """Where a mean should not be finite, NaN and an infinity are both right."""
        was_bad = False
        for done, mean, exact in zip(self.due, found, right, strict=True):
            evidence = f"{self.given} After step {done} you logged {mean:.4g}; it should be {exact:.4g}."
            if not math.isfinite(exact):
                expect(not math.isfinite(mean), evidence, BAD_LOSS_HIDDEN)
                was_bad = True
            elif was_bad:
                advice = shared.NAN_SURVIVES.because("Infinity times 0 is NaN. After each log, start from a new 0.")
                expect(math.isfinite(mean), evidence, advice)
        return [exact if math.isfinite(exact) else mean for mean, exact in zip(found, right, strict=True)]

    def _expect_timing(self) -> None:
        found = [steps for steps, *_ in self.logs]
        if found == self.due:
            return
        mistake = LOGS_MISTIMED
        if found == self.due[:-1] and self.steps % self.every:
            mistake = LAST_LOG_LOST
        elif found == [*self.due, self.steps]:
            mistake = EXTRA_LOG
        fail(f"{self.given} You log after the steps {found}; the logs are due after {self.due}.", mistake)


def _means(stretches: Sequence[Sequence[float]]) -> list[float]:
    return [sum(one) / len(one) for one in stretches]


@train_and_log.case("it logs the mean of each stretch of steps, and of the rest")
def means(answer: Answer, draw: Draw) -> None:
    _Loop(draw.uniform(8, low=0.1, high=1), every=3).expect_logs(answer)


@train_and_log.case("any number of batches works, also none")
def counts(answer: Answer, draw: Draw) -> None:
    for count, every in [(4, 2), (2, 1), (2, 5), (3, 2), (0, 2)]:
        _Loop(draw.normal(count), every).expect_logs(answer)
    _Loop(draw.normal(5), 3, is_plain=True).expect_logs(answer)


@train_and_log.case("the mean of 16-bit losses has the accuracy of float32")
def accuracy(answer: Answer, draw: Draw) -> None:
    for dtype in (torch.bfloat16, torch.float16):
        losses = draw.uniform(17, low=1, high=4)
        losses[14:] *= 15000  # Their sum does not fit in float16.
        losses = losses.to(dtype)
        _Loop(losses.float(), every=7).expect_logs(answer)
        _Loop(losses, every=7).expect_logs(answer, is_right_in_float32=True)


@train_and_log.case("values stay on their device until a log is due")
def reads(answer: Answer, draw: Draw) -> None:
    def call(device: torch.device) -> None:
        for loop in (_Loop(draw.uniform(5), 3), _Loop(draw.uniform(3).half(), 2, is_plain=True)):
            loop.losses = [one.to(device) for one in loop.losses]
            with _Reads(device, loop.note_read):
                loop.run(answer)

    expect_follows_device(call)


@train_and_log.case("losses may be 0, tiny, huge or not finite, and a stretch may be long")
def any_losses(answer: Answer, draw: Draw) -> None:
    def expect_logs(losses: list[float], every: int, dtype: torch.dtype = torch.float32) -> None:
        tensor = torch.tensor(losses, device=draw.device).to(dtype)
        _Loop(tensor.float(), every, is_plain=True).expect_logs(answer)
        if dtype != torch.float32:
            _Loop(tensor, every, is_plain=True).expect_logs(answer, is_right_in_float32=True)

    a, b, c = draw.uniform(3, low=0.1, high=1).tolist()
    expect_logs([a, 0, b, 0, 0, 0, c, -c], every=3)
    expect_logs([a * 1e-9, b * 1e-9, c * 1e-9], every=2, dtype=torch.bfloat16)
    expect_logs([a, b, a * -1e10, b * -1e10], every=2, dtype=torch.bfloat16)
    with otherwise(OLD_TOTAL_COSTS_DIGITS):
        expect_logs([a * 1e9, b * 1e9, a, b], every=2)
    for bad in (math.nan, math.inf):
        expect_logs([a, b, bad, c, a, b, bad], every=2)
    expect_logs([math.inf, -math.inf, -math.inf, a, math.nan, math.inf, b], every=2)
    expect_logs(draw.uniform(260, low=1, high=4).tolist(), every=259, dtype=torch.bfloat16)

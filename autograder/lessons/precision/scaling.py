"""An epoch in float16, with a `GradScaler`, accumulation and a scheduler."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim.lr_scheduler import LambdaLR

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, fail, new_exercise
from autograder.checking.mistakes import INPUT_CHANGED
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import STALE_GRADIENTS
from autograder.lessons.oracles import gradients_of, weights
from autograder.lessons.precision.mistakes import expect_nothing
from autograder.lessons.precision.watching import (
    AUTOCAST_ERRORS,
    Run,
    expect_no_extra_zeros,
    lopsided_error,
    partly_stale,
    regression,
)

STEPPED_AFTER_SKIP = Mistake(
    "scheduler-counts-skips",
    "The scheduler steps after an update that was skipped.",
    "`scaler.step` returns None either way, and the loss can be finite. The sign of a skip is that "
    "`scaler.update()` lowers the scale.",
)
GROWTH_TAKEN_FOR_SKIP = Mistake(
    "growth-taken-for-skip",
    "The scheduler does not step after an update that makes the scale grow.",
    "The scale changes in both directions. Only a lower scale means that the update was skipped.",
)
SCHEDULER_MISCOUNTS = Mistake(
    "scheduler-not-once-per-update",
    "The scheduler does not step exactly once after each update.",
    "Its step comes after the optimizer's, once for each group that was not skipped. `scaler.step` returns None "
    "either way, so compare the scale before and after `scaler.update()`.",
)
BAD_GROUP_REPAIRED = Mistake(
    "bad-group-repaired",
    "A group that should be skipped gives an update, with its bad values taken out.",
    "The scaler must see the bad gradient, so that it skips the update and lowers the scale. Run the backward pass "
    "for every micro-batch, and leave the bad values where they are.",
)
GOOD_GROUP_LOST = Mistake(
    "good-group-without-update",
    "A group whose gradient is finite gives no update.",
    "Every such group gives one: also the last, a short one, and those after a skip.",
)
_NOT_CLIPPED = shared.NOT_CLIPPED.because(
    "Clip in every group, between `unscale_` and the step. Call `model.parameters()` anew each time: it gives a "
    "generator, which is empty after one use."
)

scaled_epoch = new_exercise(
    "scaled_epoch",
    errors={
        **AUTOCAST_ERRORS,
        shared.UNSCALED_TWICE.because(
            "Unscale once for each group, after its last `backward()`. Then step, and call `scaler.update()`, also "
            "after a skip."
        ): r"unscale_\(\) (has already been called|is being called after step)",
        shared.LOSS_NOT_SCALED: r"Attempted (unscale_|step|update) but _scale is None",
        shared.NO_GRADIENTS: "No inf checks were recorded",
        shared.CLIPPING_RAISES: "is non-finite, so it cannot be clipped",
    },
    hints=[
        "Use two loops. The inner one only computes each loss, divides it by the size of the group, and runs the "
        "scaled backward pass.",
        "After the inner loop comes the end of lesson 3's `scaled_step`: unscale, clip, step, update the scale.",
        "Read `scaler.get_scale()` before and after the scaler's update. The scale falls only after a skip. After a "
        "good group it stays, or it grows.",
    ],
)

# Small, so that a gradient that is wrongly divided by it is still large enough to recognise.
_SCALE = 64.0
# A limit that the true gradients stay below, and the scaled ones do not.
_LOOSE = 40.0


def _factor(count: int) -> float:
    return 1 / (1 + count)


class _Epochs:
    """`sizes` counts the micro-batches of each group. The groups at the places in `bad` overflow."""

    def __init__(
        self, draw: Draw, sizes: Sequence[int], bad: Collection[int] = (), scale: float = _SCALE, **settings: Any
    ) -> None:
        # GradScaler works in float64 in some versions of PyTorch, so on MPS these cases use the CPU.
        draw = Draw(draw.seed, "scaler", draw.device_for(torch.float64), awkward=draw.awkward)
        self.run = run = Run(draw, *regression(draw, sum(sizes)), torch.float16)
        self.draw, self.scale = draw, scale
        self.group_of = [group for group, size in enumerate(sizes) for _ in range(size)]
        self.groups = [
            [place for place, one in enumerate(self.group_of) if one == group] for group in range(len(sizes))
        ]
        self.good = [group for group in range(len(sizes)) if group not in bad]
        run.overflows = {self.groups[group][0] for group in bad}
        self.scales: list[float] = []  # After each update of the scale.
        self.scheduled: list[tuple[int, int]] = []  # For each step of the scheduler: the group, and the updates so far.
        epochs = self

        class Scaler(GradScaler):
            def update(self, new_scale: Any = None) -> None:
                super().update(new_scale)
                epochs.scales.append(self.get_scale())

        class Scheduler(LambdaLR):
            def step(self, epoch: int | None = None) -> None:
                super().step(epoch)
                epochs.scheduled.append((epochs.group_of[run.latest], len(run.updates)))

        self.scaler, self.scheduler = Scaler(run.kind, scale, **settings), Scheduler(run.optimizer, _factor)
        self.scheduled.clear()  # A scheduler steps once when it is made.

    def expect_training(self, answer: Answer, max_norm: float, epochs: Sequence[slice] = (slice(None),)) -> None:
        run, start = self.run, weights(self.run.model)
        for part in epochs:
            groups = [
                [tuple(one.clone() for one in run.batches[place]) for place in group] for group in self.groups[part]
            ]
            order = [list(map(id, group)) for group in groups]
            with run.watched():
                result = answer(run.model, run.optimizer, self.scaler, self.scheduler, run.loss_fn, groups, max_norm)
            is_same = [list(map(id, group)) for group in groups] == order
            expect(is_same, "`groups` no longer holds the same micro-batches in the same order.", INPUT_CHANGED)
            expect_nothing(result)
        unscaled = f"The scale starts at {_SCALE:g}, but a backward pass gave its loss a factor of 1 or less."
        expect(
            self.scale != _SCALE or not any(0 < slope <= 1 for slope in run.slopes), unscaled, shared.LOSS_NOT_SCALED
        )
        bad = [group for group in range(len(self.groups)) if group not in self.good]
        given = f"The groups have {[len(group) for group in self.groups]} micro-batches, and are counted from 0."
        given += f" The gradient is not finite in the groups {bad}." if bad else ""
        self._expect_updates(answer, given)
        self._expect_schedule(given, grown=self._expect_scales(given))
        self._expect_gradients(f"{given} `max_norm` is {max_norm:g}.", max_norm)
        expect_close(weights(run.model), weights(run.twin), "the model after the epoch", start=start)

    def _expect_updates(self, answer: Answer, given: str) -> None:
        updated = [self.group_of[update.batch] for update in self.run.updates]
        if updated == self.good:
            return
        mistake, first_bad = None, min((self.group_of[place] for place in self.run.overflows), default=math.inf)
        if not updated and first_bad > 0:
            mistake = shared.NO_STEP
        elif updated == self.group_of:
            mistake = shared.STEPS_EVERY_BATCH
        elif any(not one.isfinite().all() for update in self.run.updates for one in update.gradients.values()):
            mistake = shared.STEPPED_ON_OVERFLOW
        elif updated == [group for group in self.good if group < first_bad] and self._bad_gradient_stayed():
            mistake = shared.BAD_GRADIENT_KEPT
        elif len(set(updated)) == len(updated) and set(updated) > set(self.good):
            # An answer that always loses a micro-batch loses the bad one too, and that is another mistake.
            _Epochs(self.draw, [5]).expect_training(answer, _LOOSE)
            mistake = BAD_GROUP_REPAIRED
        elif set(updated) < set(self.good):
            mistake = GOOD_GROUP_LOST
        fail(f"{given} The optimizer stepped in the groups {updated}; it should step in {self.good}.", mistake)

    def _bad_gradient_stayed(self) -> bool:
        """The last group is a good one, so its own gradient is finite."""
        gradients = [one.grad for one in self.run.model.parameters() if one.grad is not None]
        return self.group_of[self.run.latest] == self.good[-1] and not all(one.isfinite().all() for one in gradients)

    def _expect_scales(self, given: str) -> set[int]:
        """Returns the groups after which the scale grew."""
        scales, in_a_row, grown = [self.scale], 0, set()
        for group in range(len(self.groups)):
            in_a_row = in_a_row + 1 if group in self.good else 0
            factor = 1.0 if in_a_row else self.scaler.get_backoff_factor()
            if in_a_row and in_a_row % self.scaler.get_growth_interval() == 0:
                factor = self.scaler.get_growth_factor()
                grown.add(group)
            scales.append(scales[-1] * factor)
        evidence = f"{given} `scaler.update()` set the scales {self.scales}; it should set {scales[1:]}."
        advice = "Call `scaler.update()` once after every group, with no argument, also after a skip."
        expect(self.scales == scales[1:], evidence, shared.SCALE_SET_WRONG.because(advice) if grown else None)
        return grown

    def _expect_schedule(self, given: str, grown: set[int]) -> None:
        counts, right = [count for _, count in self.scheduled], list(range(1, len(self.good) + 1))
        if counts == right:
            return
        groups, mistake = [group for group, _ in self.scheduled], SCHEDULER_MISCOUNTS
        if [count for group, count in self.scheduled if group in self.good] == right:
            mistake = STEPPED_AFTER_SKIP
        elif groups and groups == [group for group in self.good if group not in grown]:
            mistake = GROWTH_TAKEN_FOR_SKIP
        fail(f"{given} The scheduler stepped after {counts} updates; it should step after {right}.", mistake)

    def _expect_gradients(self, given: str, max_norm: float) -> None:
        run = self.run
        schedule = LambdaLR(run.twin_optimizer, _factor)
        last: dict[str, torch.Tensor] = {}
        for group, update in zip(self.good, run.updates, strict=True):
            losses = [run.loss(run.twin(x), y) for x, y in (run.batches[place] for place in self.groups[group])]
            mean = gradients_of(torch.stack(losses).mean(), run.twin)
            norm = math.sqrt(sum(gradient.square().sum().item() for gradient in mean.values())) or max_norm
            right = {name: gradient * min(1.0, max_norm / norm) for name, gradient in mean.items()}
            # What is left from the last update is divided by the scale a second time.
            stale = {name: gradient + last.get(name, 0) / self.scale for name, gradient in right.items()}
            what = f"the gradients for the update of group {group}"
            expect_no_extra_zeros(update.gradients, right)
            mistakes = {
                STALE_GRADIENTS: partial(partly_stale, update.gradients, right, stale),
                _NOT_CLIPPED: mean,
                shared.SHORT_GRADIENT_STRETCHED: {name: one * (max_norm / norm) for name, one in mean.items()},
            }
            expect_close(update.gradients, right, what, given=given, mistakes=mistakes)
            last = right
            run.update_twin(right)
            schedule.step()


@scaled_epoch.case("each group gives one update from its mean gradient, and one step of the scheduler")
def means(answer: Answer, draw: Draw) -> None:
    _Epochs(draw, [2, 3, 1]).expect_training(answer, max_norm=_LOOSE)


@scaled_epoch.case("the true mean gradient is clipped to `max_norm`")
def clips(answer: Answer, draw: Draw) -> None:
    # In the plain model, the first and the last parameter train too.
    for epochs in (_Epochs(draw, [3, 2]), _Epochs(Draw(draw.seed, "plain", draw.device, awkward=False), [1])):
        for place, (_, y) in enumerate(epochs.run.batches):
            y.add_(-3 if place == 1 else 8)  # Large gradients that disagree, so that the place of the clipping matters.
        epochs.expect_training(answer, max_norm=draw.number(0.2, 0.3))


@scaled_epoch.case("after an overflow the scale falls, and the optimizer and the scheduler wait")
def skips(answer: Answer, draw: Draw) -> None:
    _Epochs(draw, [1, 2, 1], bad=[1]).expect_training(answer, max_norm=_LOOSE)


@scaled_epoch.case("the scale may grow, a gradient may be 0, and the next epoch goes on where this one ended")
def two_epochs(answer: Answer, draw: Draw) -> None:
    epochs = _Epochs(draw, [2, 1, 1, 1, 1], bad=[0], growth_interval=2, growth_factor=4.0, backoff_factor=0.25)
    epochs.run.spoiled = "inner.head.weight", math.nan
    epochs.run.batches[-1][1].zero_()  # The last group's loss and gradient are 0.
    epochs.run.loss = lambda output, y: lopsided_error(output, y) * y.any()
    epochs.expect_training(answer, max_norm=_LOOSE, epochs=[slice(3), slice(3, None)])


@scaled_epoch.case("the scaler may have any settings, and skips may follow each other")
def other_settings(answer: Answer, draw: Draw) -> None:
    settings = {"growth_interval": 1, "growth_factor": 1.25, "backoff_factor": 31 / 32}  # Exact in float32.
    epochs = _Epochs(draw, [1, 1, 2, 5], [1, 2], 0.5, **settings)
    epochs.run.overflows = {epochs.groups[1][-1], epochs.groups[2][-1]}
    epochs.run.spoiled = "inner.body.3.weight", -1.0
    for _, y in epochs.run.batches:
        y.add_(8)  # Far above the limit, so that another limit does not look like none.
    epochs.expect_training(answer, max_norm=0.1, epochs=[slice(3), slice(3, None)])


@scaled_epoch.case("the block is right for any kind of device")
def any_device(answer: Answer, draw: Draw) -> None:
    epochs = _Epochs(draw, [1])
    run = epochs.run
    run.expect_block_follows_device(
        lambda batch: answer(run.model, run.optimizer, epochs.scaler, epochs.scheduler, run.loss_fn, [[batch]], 1.0)
    )

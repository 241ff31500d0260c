"""Schedules, clipping and scaling at the wrong rate or in the wrong order."""

from collections.abc import Iterator

from autograder.checking.mistakes import Mistake
from autograder.diagnosis.events import Clip, Log, NeverScaled, Schedule, Update
from autograder.diagnosis.findings import Finding
from autograder.lessons.mistakes import NOT_CLIPPED
from autograder.lessons.nan_recovery.scaling import CLIPPED_WHILE_SCALED, LOSS_NOT_SCALED
from autograder.lessons.zero_grad.epoch import CLIPPED_EACH_BATCH

SCHEDULE_FIRST = Mistake(
    "scheduler-steps-first",
    "The scheduler steps before the optimizer.",
    "Call `scheduler.step()` after `optimizer.step()`.",
)
SCHEDULE_PACE = Mistake(
    "schedule-pace",
    "The schedule does not keep pace with the training.",
    "Step it in the unit that it was built for: once for each epoch, or once for each update of its own optimizer.",
)
STEPPED_WHILE_SCALED = Mistake(
    "stepped-while-scaled",
    "The optimizer applies scaled gradients.",
    "Call `scaler.step(optimizer)` and `scaler.update()`.",
)
_RESUME, _SCALED, _EPOCH = "03_nan_recovery/resume", "03_nan_recovery/scaled_step", "01_zero_grad/train_epoch"


def scheduler_first(log: Log) -> Iterator[Finding]:
    for schedule, _ in log.of(Schedule):
        # Many early steps wind a schedule forward on purpose.
        if schedule.early == 1 and schedule.updates and schedule.steps > 1:
            yield Finding(SCHEDULE_FIRST, schedule.place, "So the first rate of the schedule is never used.", _RESUME)


def schedule_pace(log: Log) -> Iterator[Finding]:
    for schedule, _ in log.of(Schedule):
        steps, updates, horizon, is_over = schedule.steps, schedule.updates, schedule.horizon, log.ending == "finished"
        counts = f"`{schedule.kind}` made {steps} steps during {updates} updates"
        if schedule.is_orphan and steps >= 2 and not updates:
            evidence, fine = (
                f"`{schedule.kind}` belongs to an optimizer that was replaced, so it sets no rate that is used.",
                "",
            )
        elif updates >= 20 and schedule.dead >= updates / 3 and steps >= updates / 2:
            evidence, fine = (
                f"{counts}. In {schedule.dead} of them the rate was under a thousandth of its highest.",
                "" if schedule.dead > updates / 2 else "you want so long a tail",
            )
        elif schedule.kind == "CosineAnnealingLR" and horizon and steps >= 2 * horizon:
            evidence, fine = f"{counts}, but was built for {horizon}, so the rate rose again.", "you want these cycles"
        elif is_over and horizon and 0 < steps <= horizon / 2 and 0.8 * horizon <= updates <= 1.2 * horizon:
            evidence, fine = f"{counts}, but was built for {horizon}.", ""
        elif (
            is_over
            and horizon
            and 0 < steps <= horizon / 3
            and (updates >= 3 * steps or log.backwards >= 0.9 * horizon)
        ):
            evidence, fine = f"{counts}, but was built for {horizon}.", "the run was meant to end early"
        elif is_over and schedule.is_rising and updates >= 3 * steps and not horizon:
            evidence, fine = f"{counts}, and was still warming up at the end.", "the run was meant to end early"
        elif updates >= 5 and steps - schedule.early >= 1.9 * updates and not horizon >= 0.9 * steps:
            evidence, fine = f"{counts}.", "it was built for that many"
        elif is_over and not steps and updates >= 20:
            evidence, fine = f"{counts}.", "the rate should stay as it is"
        else:
            continue
        yield Finding(SCHEDULE_PACE, schedule.place, evidence, _RESUME, fine)


def clipped_at_the_wrong_time(log: Log) -> Iterator[Finding]:
    working = {clip.place for clip, _ in log.of(Clip) if clip.found in ("fresh", "scaled")}
    for clip, seen in log.of(Clip):
        if clip.found == "scaled":
            mistake = CLIPPED_WHILE_SCALED.because("Call `scaler.unscale_(optimizer)` first.")
            yield Finding(
                mistake, clip.place, "After unscaling, they are smaller than your limit by the whole scale.", _SCALED
            )
        elif clip.found == "unfinished" and seen.count >= 3:
            mistake = CLIPPED_EACH_BATCH.because("Clip once, just before `step()`.")
            yield Finding(
                mistake,
                clip.place,
                "More was added to these gradients after they were clipped.",
                _EPOCH,
                "each part should be limited",
            )
        elif clip.found in ("applied", "nothing") and clip.place not in working and seen.count >= 2:
            found = "only gradients that had already been applied" if clip.found == "applied" else "no gradients"
            yield Finding(NOT_CLIPPED, clip.place, f"This call found {found}, {seen.count} times.", _EPOCH)


def scaled_by_half(log: Log) -> Iterator[Finding]:
    for event, _ in log.of(NeverScaled):
        mistake = LOSS_NOT_SCALED.because("Call `scaler.scale(loss).backward()`.")
        yield Finding(mistake, event.place, "The scaler then divides gradients that it never multiplied.", _SCALED)
    for update, seen in log.of(Update):
        if update.is_scaled and seen.count >= 2:
            yield Finding(
                STEPPED_WHILE_SCALED, update.step, "The loss was scaled, and nothing unscaled its gradients.", _SCALED
            )


RULES = [scheduler_first, schedule_pace, clipped_at_the_wrong_time, scaled_by_half]

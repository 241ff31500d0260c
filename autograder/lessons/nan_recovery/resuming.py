"""A run that is killed, and goes on from its file as if nothing had happened."""

import io
import pickle
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, LinearLR, LRScheduler, OneCycleLR

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, fail, matches, new_exercise
from autograder.checking.mistakes import MODE_CHANGED
from autograder.lessons.mistakes import NO_FILE_YET, RANDOM_STATE_LOST
from autograder.lessons.nan_recovery.faults import GOOD
from autograder.lessons.nan_recovery.files import OVERWRITTEN_IN_PLACE, Checkpoint
from autograder.lessons.nan_recovery.training import Problem, Setup, State, differing, expect_part, groups, same, sgd

STARTS_OVER = Mistake(
    "starts-over",
    "The second run starts again from epoch 0.",
    "Put the number of finished epochs in the file, and start the loop there.",
)
NO_CHECKPOINT = Mistake(
    "no-checkpoint",
    "Finished epochs left no file at `path`.",
    "A process that is killed never reaches the code after the loop. Save after every epoch, and make sure that the "
    "file ends up under the name `path`.",
)
EPOCH_REPEATED = Mistake(
    "epoch-repeated",
    "The last finished epoch runs a second time.",
    "If the file holds the number of the epoch that has just ended, the run goes on with the one after it.",
)
MODEL_NOT_LOADED = Mistake(
    "model-not-loaded",
    "The resumed run has the weights or buffers of a new model.",
    "Save the model's whole `state_dict()`, and load it into the model that you are given.",
)
OPTIMIZER_NOT_LOADED = Mistake(
    "optimizer-not-loaded",
    "The resumed optimizer has no state.",
    "Without its momentum the run takes another path. Save and load the optimizer's `state_dict()` too.",
)
SCHEDULER_NOT_LOADED = Mistake(
    "scheduler-not-loaded",
    "The resumed scheduler counts from 0 again.",
    "The optimizer's state holds the current rate, so the first epoch looks right. The scheduler's own state says "
    "how far the schedule has come.",
)
SCHEDULER_BUILT_LATE = Mistake(
    "scheduler-built-late",
    "The scheduler was built after the optimizer's state was loaded.",
    "Building a scheduler sets the optimizer's rate, and loading the scheduler's state does not set it back. Build "
    "everything first, then load everything.",
)
SCHEDULE_BEHIND = Mistake(
    "schedule-behind",
    "The learning rate is still that of the epoch before.",
    "Step the scheduler after each epoch, and save after that step.",
)
UNSAFE_FILE = Mistake(
    "unsafe-file",
    "Plain `torch.load` refuses your file.",
    "By default it reads only tensors and plain Python values, because other objects can run code as they load. "
    "Save `state_dict()`s, not whole objects or NumPy arrays.",
)
SECOND_FILE = Mistake(
    "second-file-needed",
    "Your code needs a second file beside `path`, and it is not there.",
    "Only the file at `path` survives. Two files also cannot be replaced in one step, so put everything in one.",
)
EPOCH_NOT_SAVED = Mistake(
    "epoch-not-saved",
    "After a finished epoch, the file at `path` is still the old one.",
    "Write a new checkpoint after every epoch, also after the last one and in a run that was resumed.",
)
WRONG_FIRST_EPOCH = Mistake(
    "resumed-at-wrong-epoch",
    "The resumed run does not start with the first epoch that is left.",
    "Save the number of epochs that are done, counted over all the starts. That is also the index of the next one.",
)
WRONG_LAST_EPOCH = Mistake(
    "ends-at-wrong-epoch",
    "The run does not end after `epochs` epochs in all.",
    "`epochs` counts those of earlier starts too. The last call is `run_epoch(epochs - 1)`.",
)
SCHEDULE_AHEAD = Mistake(
    "schedule-ahead",
    "The learning rate is already that of the next epoch.",
    "Step the scheduler once for each epoch, after `run_epoch`. A loaded scheduler needs no extra step.",
)
SETTINGS_NOT_LOADED = Mistake(
    "settings-not-loaded",
    "The resumed optimizer has a setting of a new one.",
    "The rates and the other settings are in `param_groups`, and a scheduler may change any of them. Load the "
    "optimizer's whole `state_dict()`.",
)
SCHEDULER_PARTLY_LOADED = Mistake(
    "scheduler-partly-loaded",
    "The resumed scheduler has the right `last_epoch`, but not the rest of its state.",
    "Some schedulers keep other counts too. Save and load the whole `state_dict()`.",
)

resume = new_exercise(
    "resume",
    errors={
        NO_FILE_YET: r"^FileNotFoundError.*directory: '[^']*checkpoint\.(pt|bin)'$",
        SECOND_FILE: r"^FileNotFoundError.*directory: '[^']*/run/(?!checkpoint\.(pt|bin)')[^'/]*'$",
    },
    hints=[
        "List what the next epoch depends on. There are five things, and one of them is only a number.",
        "The order is: build the scheduler, load if there is a file, then loop. In the loop: train, step the "
        "scheduler, save.",
        "Save one dict with the three `state_dict()`s, `torch.get_rng_state()` and the next epoch. Save it under "
        "another name, and move it with `Path.replace`.",
    ],
)

_EPOCHS = 4
_START_FACTOR = 0.25
Schedule = Callable[[Optimizer], LRScheduler]


def _warm_up(optimizer: Optimizer) -> LRScheduler:
    return LinearLR(optimizer, start_factor=_START_FACTOR, total_iters=_EPOCHS + 1)


def _one_cycle(optimizer: Optimizer) -> LRScheduler:
    """It changes the momentum too."""
    return OneCycleLR(optimizer, max_lr=0.1, total_steps=4 * _EPOCHS, div_factor=3)


def _restarts(optimizer: Optimizer) -> LRScheduler:
    """Its rate does not follow from `last_epoch` alone."""
    return CosineAnnealingWarmRestarts(optimizer, T_0=_EPOCHS + 1)


class _Killed(BaseException):
    """Stands for the end of the process, so `except Exception` does not stop it."""


class _KillsTheSave:
    def __reduce__(self) -> NoReturn:
        raise _Killed


class _Moment(NamedTuple):
    state: State
    rates: list[float]
    generator: Tensor


class _Program:
    """One start of a training script: new objects, the same seed, and nothing but the file from earlier starts."""

    def __init__(self, problem: Problem, schedule: Schedule, plain: list[_Moment], name: str = "checkpoint.pt") -> None:
        self.problem, self.schedule, self.plain, self.name = problem, schedule, plain, name
        self.run = problem.start()
        self.first = self.next = 0
        self.built_late = False

    def make_scheduler(self, optimizer: Optimizer) -> LRScheduler:
        self.built_late = bool(optimizer.state)
        self.run.scheduler = scheduler = self.schedule(optimizer)
        return scheduler

    def moment(self) -> _Moment:
        return _Moment(self.run.state(), self.run.rates(), torch.get_rng_state())

    def train(self) -> None:
        batch = self.problem.batches[0]
        rows = torch.randperm(len(batch.x))[:-1]
        self.run.backward(batch._replace(x=batch.x[rows], y=batch.y[rows]))
        self.run.optimizer.step()

    def _given(self, when: str) -> str:
        return (f"This run found a file with {self.first} epochs done. " if self.first else "") + f"This is {when}."

    def expect_epoch(self, epoch: object) -> None:
        if not matches(epoch, self.next) or self.next == _EPOCHS:
            wanted = f"`run_epoch({self.next})`" if self.next < _EPOCHS else "no more epochs"
            mistake = WRONG_LAST_EPOCH if matches(epoch, self.next) else None
            if isinstance(epoch, int) and self.next == self.first > 0:
                mistake = mistake or {self.first - 1: EPOCH_REPEATED, 0: STARTS_OVER}.get(epoch, WRONG_FIRST_EPOCH)
            fail(
                f"With {self.next} of {_EPOCHS} epochs done, you called `run_epoch({epoch!r})`; expected {wanted}.",
                mistake,
            )

    def _cause_of_rates(self, now: _Moment, right: _Moment) -> Mistake | None:
        count, resumed = now.state.schedule.get("last_epoch"), self.next > self.first > 0
        if self.built_late:
            return SCHEDULER_BUILT_LATE if matches(now.rates, [rate * _START_FACTOR for rate in right.rates]) else None
        if resumed and count == self.next - self.first:
            return SCHEDULER_NOT_LOADED
        if resumed and count == self.next and self.schedule is _restarts:
            return SCHEDULER_PARTLY_LOADED
        if self.next == self.first > 1 and now.rates == self.plain[0].rates:
            return SETTINGS_NOT_LOADED
        for step, mistake in [(-1, SCHEDULE_BEHIND), (1, SCHEDULE_AHEAD)]:
            if 0 <= self.next + step <= _EPOCHS and matches(now.rates, self.plain[self.next + step].rates):
                return mistake
        return None

    def expect_on_course(self, when: str) -> None:
        now, right, new, given = self.moment(), self.plain[self.next], self.plain[0], self._given(when)
        self.run.expect_connected()
        expect(self.run.model.training, f"{given} The model is in evaluation mode.", MODE_CHANGED)
        for part in ("weights", "buffers", "memory"):
            fresh = self.first and same(getattr(now.state, part), getattr(new.state, part))
            mistake = OPTIMIZER_NOT_LOADED if part == "memory" else MODEL_NOT_LOADED
            expect_part(part, now.state, right.state, given, mistake if fresh else None, exact=False)
        if now.rates != right.rates:
            for number, (yours, rate) in enumerate(zip(now.rates, right.rates, strict=True)):
                named = {cause: yours} if (cause := self._cause_of_rates(now, right)) else {}
                expect_close(yours, rate, f"the rate of parameter group {number}", mistakes=named, given=given)
        if not same(now.state.settings, right.state.settings):
            wrong = differing(now.state.settings, right.state.settings)
            fresh = self.first and not set(wrong) <= set(differing(now.state.settings, new.state.settings))
            expect_part("settings", now.state, right.state, given, SETTINGS_NOT_LOADED if fresh else None, exact=False)
        if self.next < _EPOCHS:
            evidence = f"{given} `torch.get_rng_state()` differs from that of a plain loop."
            expect(torch.equal(now.generator, right.generator), evidence, RANDOM_STATE_LOST)

    def start(
        self, answer: Answer, file: bytes | None = None, done: int = 0, kill_in: int = -1, kill_saving: int = -1
    ) -> bytes | None:
        """Runs the answer in a new folder that holds `file`, and returns the file that it leaves."""
        self.first = self.next = done
        left: list[bytes | None] = []

        def expect_saved() -> None:
            if self.next > self.first:
                when, now = f"After epoch {self.next - 1}", checkpoint.read()
                expect(now is not None, f"{when} there is no file at `path`.", NO_CHECKPOINT)
                expect(now != checkpoint.remembered, f"{when} the file has not changed.", EPOCH_NOT_SAVED)
            evidence = f"After epoch {kill_saving} the optimizer's state was not saved."
            expect(not 0 <= kill_saving < self.next, evidence)

        def run_epoch(epoch: object) -> None:
            self.expect_epoch(epoch)
            expect_saved()
            self.expect_on_course(f"the start of epoch {self.next}")
            self.train()
            checkpoint.remember()
            if self.next == kill_in:
                # Read it now: a process that is killed runs no `finally` block.
                left.append(checkpoint.read())
                raise _Killed
            if self.next == kill_saving:
                next(iter(self.run.optimizer.state.values()))["note"] = _KillsTheSave()
            self.next += 1

        with tempfile.TemporaryDirectory() as folder:
            checkpoint = Checkpoint(Path(folder), self.name, file)
            with suppress(_Killed), checkpoint.watched():
                run = self.run
                result = answer(checkpoint.path, run.model, run.optimizer, self.make_scheduler, run_epoch, _EPOCHS)
                evidence = f"Your code returned with {self.next} of {_EPOCHS} epochs done."
                expect(self.next == _EPOCHS, evidence, WRONG_LAST_EPOCH if self.next else None)
                expect_saved()
                self.expect_on_course("the end of the run")
                expect_close(result, None)
            if kill_saving >= 0 and (now := checkpoint.read()) is not None:
                evidence = f"The run was killed as it saved after epoch {kill_saving}. The file is now broken."
                expect(now == checkpoint.remembered, evidence, OVERWRITTEN_IN_PLACE)
            checkpoint.expect_never_at_risk()
            return left[0] if left else checkpoint.read()


def _plain_run(
    draw: Draw, setup: Setup, schedule: Schedule, batch_norm: bool = False
) -> tuple[Problem, Schedule, list[_Moment]]:
    """Also gives the start of each epoch, and the end, in a loop that is never stopped."""
    # Always on the CPU: the exercise covers only its generator, and `map_location` must not decide a score.
    problem = Problem(Draw(draw.seed, "files", torch.device("cpu"), awkward=draw.awkward), setup, [GOOD], batch_norm)
    program = _Program(problem, schedule, [])
    scheduler = program.make_scheduler(program.run.optimizer)
    moments = [program.moment()]
    for _ in range(_EPOCHS):
        program.train()
        scheduler.step()
        moments.append(program.moment())
    return problem, schedule, moments


@resume.case("a run that is killed in an epoch goes on exactly, from the file alone (parameter groups)")
def killed_in_an_epoch(answer: Answer, draw: Draw) -> None:
    # Saving and loading cost time for each tensor, so only this case has buffers.
    plain = _plain_run(draw, groups, _warm_up, batch_norm=True)
    file = _Program(*plain).start(answer, kill_in=2)
    file = _Program(*plain).start(answer, file, done=2)
    _Program(*plain).start(answer, file, done=_EPOCHS)


@resume.case("a finished run leaves a file that plain `torch.load` reads, and a new start only loads it")
def finished(answer: Answer, draw: Draw) -> None:
    plain = _plain_run(draw, sgd, _one_cycle)
    file = _Program(*plain).start(answer)
    try:
        torch.load(io.BytesIO(file or b""), weights_only=True)
    except pickle.UnpicklingError:
        fail("`torch.load(path)` raises UnpicklingError.", UNSAFE_FILE)
    except (RuntimeError, EOFError):
        fail("`torch.load(path)` cannot read the file.", UNSAFE_FILE.because("Write it with `torch.save`."))
    _Program(*plain).start(answer, file, done=_EPOCHS)


@resume.case("a run that is killed while it saves goes on from the checkpoint before")
def killed_while_saving(answer: Answer, draw: Draw) -> None:
    # Another suffix, so that a name made by replacing ".pt" is `path` itself.
    program = partial(_Program, *_plain_run(draw, sgd, _restarts), "checkpoint.bin")
    file = program().start(answer, kill_saving=0)
    file = program().start(answer, file, kill_saving=1)
    program().start(answer, file, done=1, kill_in=2)

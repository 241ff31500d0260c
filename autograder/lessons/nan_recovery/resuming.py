"""A run that is killed, and goes on from its file as if nothing had happened."""

import io
import pickle
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LinearLR

from autograder.checking import Answer, Draw, Exercise, Mistake, expect, fail, matches
from autograder.lessons.nan_recovery.faults import GOOD
from autograder.lessons.nan_recovery.files import OVERWRITTEN_IN_PLACE, Checkpoint
from autograder.lessons.nan_recovery.training import Problem, Setup, State, expect_part, expect_rates, groups, same, sgd

STARTS_OVER = Mistake(
    "starts-over",
    "The second run starts again from epoch 0.",
    "Put the number of finished epochs in the file, and start the loop there.",
)
NO_CHECKPOINT = Mistake(
    "no-checkpoint",
    "Finished epochs left no file at `path`.",
    "A process that is killed never reaches the code after the loop. Save inside the loop, and make sure that the "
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
RANDOM_STATE_LOST = Mistake(
    "random-state-lost",
    "The random generator is not where a plain run would have it.",
    "The batches then come in another order. A seed puts the generator at the start of a sequence. To go on from "
    "the middle, save its state and set that state again.",
)
UNSAFE_FILE = Mistake(
    "unsafe-file",
    "Plain `torch.load` refuses your file.",
    "By default it reads only tensors and plain Python values, because other objects can run code as they load. "
    "Save `state_dict()`s, not whole objects or NumPy arrays.",
)
NO_FILE_YET = Mistake(
    "no-file-yet",
    "Your code opened a file that does not exist.",
    "The first run has no checkpoint. Load only if `path.exists()`.",
)

resume = Exercise(
    "resume",
    errors={NO_FILE_YET: r"^FileNotFoundError.*directory: '[^']*checkpoint\.pt'$"},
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

    def __init__(self, problem: Problem, plain: list[_Moment]) -> None:
        self.problem, self.plain = problem, plain
        self.run = problem.start()
        self.first = self.next = 0
        self.built_late = False

    def make_scheduler(self, optimizer: Optimizer) -> LinearLR:
        self.built_late = bool(optimizer.state)
        self.run.scheduler = scheduler = LinearLR(optimizer, start_factor=_START_FACTOR, total_iters=_EPOCHS + 1)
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
            known = {0: STARTS_OVER, self.first - 1: EPOCH_REPEATED} if self.next == self.first > 1 else {}
            mistake = known.get(epoch) if isinstance(epoch, int) else None
            fail(
                f"With {self.next} of {_EPOCHS} epochs done, you called `run_epoch({epoch!r})`; expected {wanted}.",
                mistake,
            )

    def expect_on_course(self, when: str) -> None:
        now, right, new, given = self.moment(), self.plain[self.next], self.plain[0], self._given(when)
        self.run.expect_connected()
        for part in ("weights", "buffers", "memory"):
            fresh = self.first and same(getattr(now.state, part), getattr(new.state, part))
            mistake = OPTIMIZER_NOT_LOADED if part == "memory" else MODEL_NOT_LOADED
            expect_part(part, now.state, right.state, given, mistake if fresh else None, exact=False)
        if now.rates != right.rates:
            cause, signature = SCHEDULE_BEHIND, self.plain[max(self.next - 1, 0)].rates
            if self.built_late:
                cause, signature = SCHEDULER_BUILT_LATE, [rate * _START_FACTOR for rate in right.rates]
            elif self.next > self.first > 0 and now.state.schedule.get("last_epoch") == self.next - self.first:
                cause, signature = SCHEDULER_NOT_LOADED, now.rates
            expect_rates(now.rates, right.rates, given, "", cause if matches(now.rates, signature) else None)
        if self.next < _EPOCHS:
            evidence = f"{given} `torch.get_rng_state()` differs from that of a plain loop."
            expect(torch.equal(now.generator, right.generator), evidence, RANDOM_STATE_LOST)

    def start(
        self, answer: Answer, file: bytes | None = None, done: int = 0, kill_in: int = -1, kill_saving: int = -1
    ) -> bytes | None:
        """Runs the answer in a new folder that holds `file`, and returns the file that it leaves."""
        self.first = self.next = done
        left: list[bytes | None] = []

        def expect_killed_in_time() -> None:
            expect(not 0 <= kill_saving < self.next, f"After epoch {kill_saving} the optimizer's state was not saved.")

        def run_epoch(epoch: object) -> None:
            expect_killed_in_time()
            self.expect_epoch(epoch)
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
            checkpoint = Checkpoint(Path(folder), file)
            with suppress(_Killed), checkpoint.watched():
                answer(checkpoint.path, self.run.model, self.run.optimizer, self.make_scheduler, run_epoch, _EPOCHS)
                expect_killed_in_time()
                expect(self.next == _EPOCHS, f"Your code returned with {self.next} of {_EPOCHS} epochs done.")
                self.expect_on_course("the end of the run")
            if kill_saving >= 0:
                checkpoint.expect_never_at_risk()
            return left[0] if left else checkpoint.read()


def _plain_run(draw: Draw, setup: Setup, batch_norm: bool = False) -> tuple[Problem, list[_Moment]]:
    """The problem, and the start of each epoch and the end in a loop that is never stopped."""
    # Always on the CPU: the exercise covers only its generator, and `map_location` must not decide a score.
    problem = Problem(Draw(draw.seed, "files", torch.device("cpu")), setup, [GOOD], batch_norm)
    program = _Program(problem, [])
    scheduler = program.make_scheduler(program.run.optimizer)
    moments = [program.moment()]
    for _ in range(_EPOCHS):
        program.train()
        scheduler.step()
        moments.append(program.moment())
    return problem, moments


@resume.case("a run that is killed in an epoch goes on exactly, from the file alone (parameter groups)")
def killed_in_an_epoch(answer: Answer, draw: Draw) -> None:
    # Saving and loading cost time for each tensor, so only this case has buffers.
    plain = _plain_run(draw, groups, batch_norm=True)
    file = _Program(*plain).start(answer, kill_in=2)
    expect(file is not None, "After two finished epochs there is no file at `path`.", NO_CHECKPOINT)
    file = _Program(*plain).start(answer, file, done=2)
    _Program(*plain).start(answer, file, done=_EPOCHS)


@resume.case("a finished run leaves a file that plain `torch.load` reads, and a new start only loads it")
def finished(answer: Answer, draw: Draw) -> None:
    plain = _plain_run(draw, sgd)
    if (file := _Program(*plain).start(answer)) is None:
        fail("After the last epoch there is no file at `path`.")
    try:
        torch.load(io.BytesIO(file), weights_only=True)
    except pickle.UnpicklingError:
        fail("`torch.load(path)` raises UnpicklingError.", UNSAFE_FILE)
    except (RuntimeError, EOFError):
        fail("`torch.load(path)` cannot read the file. Write it with `torch.save`.")
    _Program(*plain).start(answer, file, done=_EPOCHS)


@resume.case("a run that is killed while it saves goes on from the checkpoint before")
def killed_while_saving(answer: Answer, draw: Draw) -> None:
    plain, done = _plain_run(draw, sgd), draw.integer(2, 3)
    file = _Program(*plain).start(answer, kill_saving=done)
    if file is None:
        fail(f"The run was killed as it saved after epoch {done}, and there is no file at `path`.")
    try:
        # Only the archive is opened: whether its contents are safe to load is another case.
        intact = any(name.endswith("data.pkl") for name in zipfile.ZipFile(io.BytesIO(file)).namelist())
    except zipfile.BadZipFile:
        intact = False
    expect(intact, f"The run was killed as it saved after epoch {done}. The file is now broken.", OVERWRITTEN_IN_PLACE)
    _Program(*plain).start(answer, file, done=done)

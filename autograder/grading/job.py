"""What is sent to the process that runs a submission, and what comes back. All of it is plain data."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from autograder.checking.verdict import Verdict

T = TypeVar("T")
# By relative path: a file's content, where to copy it from, or None for a folder.
Files = dict[str, bytes | Path | None]


@dataclass(frozen=True)
class Limits:
    """docs/instructors.md describes each. Set them in nbgrader_config.py, as in `c.Grading.cell_seconds = 60`."""

    cell_seconds: float = 30
    total_seconds: float = 600
    memory_megabytes: int = 4096
    processes: int = 16
    disk_megabytes: int = 256
    output_characters: int = 10_000

    def __post_init__(self) -> None:
        if wrong := [name for name, value in vars(self).items() if not value > 0]:
            raise ValueError(f"{wrong[0]} must be more than 0")


@dataclass(frozen=True)
class Settings:
    """How a lesson's submissions are run. `hidden` are folders that they must not read.

    `data` are files and folders that they may read, by the name under which they look for each. `imports` are the
    modules that the instructor's code uses. `seed` makes the hidden inputs. A grader that is root may name a `user`.
    """

    lesson: str
    limits: Limits = Limits()
    device: str = ""
    fork: bool = True
    isolate: bool = True
    hidden: tuple[str, ...] = ()
    data: dict[str, str] = field(default_factory=dict)
    imports: tuple[str, ...] = ()
    seed: int = 1
    user: int | None = None

    def __post_init__(self) -> None:
        if self.seed < 1:
            raise ValueError("seed must be 1 or more")


@dataclass(frozen=True)
class Step:
    """One thing to run for the cell at `slot` of the assignment's notebook number `notebook`.

    "code" runs `source`. "test" runs `source` and scores it. "check" judges the exercise `check`. A step with
    `unless_passed` runs only while the test at that slot has not passed. `left_out` numbers the statements that must
    not run. `is_given` says that the instructor wrote the cell, and `draws` that its figures and tables are wanted.
    """

    kind: Literal["code", "test", "check"]
    slot: int
    source: str = ""
    check: str = ""
    unless_passed: int | None = None
    notebook: int = 0
    is_given: bool = False
    draws: bool = False
    left_out: tuple[int, ...] = ()


@dataclass(frozen=True)
class Job:
    """`files` are put in the scratch folder. Those in `given` are the instructor's.

    `secrets` are files that only the checks may read. After `seconds` on the clock, the job ends with what it has.
    """

    steps: list[Step]
    files: Files = field(default_factory=dict)
    given: tuple[str, ...] = ()
    secrets: dict[str, str] = field(default_factory=dict)
    seconds: float = math.inf


@dataclass(frozen=True)
class Request:
    """What a worker is told. `passed` lists the tests that an earlier worker has passed for the same notebook."""

    settings: Settings
    scratch: str
    steps: list[Step]
    passed: list[int]
    given: tuple[str, ...] = ()
    secrets: dict[str, str] = field(default_factory=dict)


class Ready(msgspec.Struct, frozen=True, tag=True):
    """A worker's first reply. `refusal` says why it cannot run the lesson, and `not_isolated` why it is not.

    `no_gpu` says why it cannot use the GPU that it was asked to.
    """

    device: str = ""
    not_isolated: str = ""
    refusal: str = ""
    no_gpu: str = ""
    is_other_user: bool = False


class Statement(msgspec.Struct, frozen=True, tag=True):
    """A worker is about to run this statement of a cell. -1 stands for the step as a whole."""

    number: int = -1
    code: str = ""


class Signal(msgspec.Struct, frozen=True, tag=True):
    """A worker that may not signal its own children asks the grader to."""

    pid: int
    number: int


@dataclass(frozen=True)
class Failure:
    """`error` is what the statement raised, and `stopped` why it was ended. `by_limit` is false for a crash."""

    statement: Statement
    error: str = ""
    stopped: str = ""
    by_limit: bool = False


@dataclass(frozen=True)
class Output:
    """`data` is by media type. None of it can be trusted."""

    kind: Literal["stdout", "stderr", "display", "error"]
    data: dict[str, str]


class StepResult(msgspec.Struct, frozen=True, tag=True):
    """`passed` is the positive evidence that a test ran and passed.

    `value` is what a plain test gave as its result, if that is a number. `gpu_failed` says that the GPU has stopped
    or is full. `defined_in` are the slots of the cells that gave a checked answer its value.
    """

    skipped: bool = False
    passed: bool = False
    verdict: Verdict | None = None
    value: float | None = None
    outputs: tuple[Output, ...] = ()
    failures: tuple[Failure, ...] = ()
    gpu_failed: bool = False
    defined_in: tuple[int, ...] = ()

    @property
    def error(self) -> str:
        return next((failure.error for failure in self.failures if failure.error), "")

    @property
    def stopped(self) -> str:
        return next((failure.stopped for failure in self.failures if failure.stopped), "")

    @property
    def words(self) -> str:
        """All that is said about what went wrong."""
        findings = [case.finding for case in self.verdict.cases if case.finding] if self.verdict else []
        return "\n".join([*(failure.error for failure in self.failures), *(one.evidence for one in findings)])


@dataclass(frozen=True)
class Outcome:
    """The results, by the step's place in the job. `trouble` says why other steps were not reached.

    `left_gpu` says that the job was started again on the CPU.
    """

    results: dict[int, StepResult]
    trouble: str = ""
    left_gpu: bool = False


class MachineTrouble(OSError):
    """The machine kept a job from running as it should. That is no result, and the job must be tried again."""


def encode(message: object) -> bytes:
    """One line of JSON. Never pickle: what a submission's process sends must not be able to run code."""
    # Not msgspec's own JSON, which has no NaN. Text that UTF-8 cannot hold becomes "?".
    return json.dumps(msgspec.to_builtins(message), ensure_ascii=False).encode("utf-8", "replace") + b"\n"


def decode(line: bytes, kind: type[T] | Any) -> T:
    return msgspec.convert(json.loads(line), kind)

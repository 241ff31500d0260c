"""What is sent to the process that runs a submission, and what comes back. All of it is plain data."""

import json
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import msgspec

from autograder.checking.verdict import Verdict

T = TypeVar("T")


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
    """How a lesson's submissions are run. `hidden` are folders that they must not read."""

    lesson: str
    limits: Limits = Limits()
    device: str = ""
    fork: bool = True
    isolate: bool = True
    hidden: tuple[str, ...] = ()


@dataclass(frozen=True)
class Step:
    """One thing to run for the cell at `slot`.

    "code" runs `source`. "test" runs `source` and scores it. "check" judges the exercise `check`. A step with
    `unless_passed` runs only while the test at that slot has not passed. If a step had to be stopped,
    `fallback` runs in its place when the submission is started again.
    """

    kind: Literal["code", "test", "check"]
    slot: int
    source: str = ""
    check: str = ""
    unless_passed: int | None = None
    fallback: str = ""


@dataclass(frozen=True)
class Job:
    """`files` are put in the scratch folder."""

    steps: list[Step]
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    """What a worker is told. `passed` lists the tests that an earlier worker has passed for the same job."""

    settings: Settings
    scratch: str
    steps: list[Step]
    passed: list[int]


@dataclass(frozen=True)
class Ready:
    """A worker's first reply. `refusal` says why it cannot run the lesson, and `not_isolated` why it is not.

    `no_gpu` says why it cannot use the GPU that it was asked to.
    """

    device: str = ""
    not_isolated: str = ""
    refusal: str = ""
    no_gpu: str = ""


@dataclass(frozen=True)
class StepResult:
    """`passed` is the positive evidence that a test ran and passed. `stopped` says why the step was ended.

    `value` is what a plain test gave as its result, if that is a number. `gpu_failed` says that the GPU has stopped
    or is full. `defined_in` are the slots of the cells that gave a checked answer its value.
    """

    skipped: bool = False
    passed: bool = False
    verdict: Verdict | None = None
    value: float | None = None
    printed: str = ""
    error: str = ""
    stopped: str = ""
    gpu_failed: bool = False
    defined_in: tuple[int, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """One result for each step that was reached. `trouble` says why the others were not.

    `left_gpu` says that the job was started again on the CPU.
    """

    results: list[StepResult]
    trouble: str = ""
    left_gpu: bool = False


def encode(message: object) -> bytes:
    """One line of JSON. Never pickle: what a submission's process sends must not be able to run code."""
    # Not msgspec's own JSON, which has no NaN. Text that UTF-8 cannot hold becomes "?".
    return json.dumps(msgspec.to_builtins(message), ensure_ascii=False).encode("utf-8", "replace") + b"\n"


def decode(line: bytes, kind: type[T]) -> T:
    return msgspec.convert(json.loads(line), kind)

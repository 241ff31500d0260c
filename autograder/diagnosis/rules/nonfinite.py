"""A NaN or an infinity that reached the model."""

from collections.abc import Iterator

from autograder.checking.mistakes import Mistake
from autograder.diagnosis.events import Log, NotFinite
from autograder.diagnosis.findings import Finding

NAN_REACHES_MODEL = Mistake(
    "nan-reaches-model",
    "A NaN or an infinity has spoiled the model.",
    "Make the input of that operation safe. To survive a bad batch, skip its step and restore BatchNorm's buffers.",
)


def nan_reaches_model(log: Log) -> Iterator[Finding]:
    for event, seen in log.of(NotFinite):
        lesson = "03_nan_recovery/guarded_step" if event.direction == "forward" else "03_nan_recovery/safe_distance"
        when = f" of step {seen.first}" if seen.first <= log.updates else ""
        evidence = f"{event.operation} made it in the {event.direction} pass{when}, and it reached {event.reached}."
        yield Finding(NAN_REACHES_MODEL, event.place, evidence, lesson)


RULES = [nan_reaches_model]

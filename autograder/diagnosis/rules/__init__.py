"""Each rule is a function from the log of a run to findings. It knows no name or text of the user's."""

from collections.abc import Callable, Iterator

from autograder.diagnosis import events
from autograder.diagnosis.events import Log
from autograder.diagnosis.findings import Finding, Report
from autograder.diagnosis.rules import (
    checkpoints,
    gradients,
    losses,
    modes,
    nonfinite,
    optimizers,
    parameters,
    precision,
    ranks,
    schedules,
    tokens,
)

Rule = Callable[[Log], Iterator[Finding]]
_FAMILIES = (
    gradients,
    optimizers,
    parameters,
    modes,
    losses,
    schedules,
    nonfinite,
    precision,
    checkpoints,
    ranks,
    tokens,
)
RULES: list[Rule] = [rule for family in _FAMILIES for rule in family.RULES]
_OF_TAPES = (events.TapeGradient, events.TapeCall, events.TapeLoss, events.MetricUse)
_ENDINGS = {"steps": "the last update that was asked for", "interrupted": "Ctrl-C", "crashed": "the crash"}


def report(log: Log, error: str = "") -> Report:
    rules = list(RULES)
    if any(True for kind in _OF_TAPES for _ in log.of(kind)):
        from autograder.diagnosis.rules import tape  # Its mistakes live with the lesson, which imports TensorFlow.

        rules += tape.RULES
    found: dict[tuple, Finding] = {}
    for finding in sorted(
        (finding for rule in rules for finding in rule(log)), key=lambda one: one.severity != "fault"
    ):
        found.setdefault((finding.mistake.slug, finding.place), finding)
    findings = sorted(found.values(), key=lambda one: (one.severity != "fault", one.place))
    not_checked, saw_training = list(log.not_checked), bool(log.updates or findings)
    if not log.updates:
        seen = "Gradients were computed, but no weights were updated" if log.backwards else "No training was seen"
        not_checked.insert(0, f"Training. {seen}. Only PyTorch and Keras 3 are watched, and only in this process.")
    if log.ending in _ENDINGS:
        not_checked.append(f"Whatever comes after {_ENDINGS[log.ending]}.")
    return Report(findings, log.updates, not_checked, log.ending, error, saw_training)

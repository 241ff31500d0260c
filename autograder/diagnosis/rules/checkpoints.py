"""Activation checkpoints whose second run is missing, or is not the same as the first."""

from collections.abc import Iterator

from autograder.diagnosis.events import Log, SecondRun, Starved
from autograder.diagnosis.findings import Finding
from autograder.lessons.memory.checkpoints import DROPOUT_DRAWN_AGAIN, LAST_GROUP_RERUN
from autograder.lessons.memory.common import LEFT_OUT_OF_GRAPH

_LESSON = "10_memory/run_checkpointed"


def left_out_of_graph(log: Log) -> Iterator[Finding]:
    for starved, _ in log.of(Starved):
        if starved.operation == "checkpoint":
            evidence = f"{starved.name} runs in this checkpoint and is in an optimizer, but never got a gradient."
            yield Finding(LEFT_OUT_OF_GRAPH, starved.place, evidence, _LESSON)


def second_run_differs(log: Log) -> Iterator[Finding]:
    for run, _ in log.of(SecondRun):
        if run.differs_in == "randomness":
            evidence = "This checkpoint drew random numbers, and its second run started from another state."
            yield Finding(DROPOUT_DRAWN_AGAIN, run.place, evidence, "10_memory/recompute", "it sets its own seed")
        else:
            evidence = "The second run of this checkpoint used none of the parameters that its first run had used."
            yield Finding(LAST_GROUP_RERUN, run.place, evidence, _LESSON)


RULES = [left_out_of_graph, second_run_differs]

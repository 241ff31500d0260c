"""What a language model is trained to predict."""

from collections import Counter
from collections.abc import Iterator

from autograder.diagnosis.events import Log, TokenTargets
from autograder.diagnosis.findings import Finding
from autograder.lessons.mistakes import NOT_SHIFTED, PADDING_IS_TARGET, WRONG_TARGET

_LESSON, _ENOUGH = "12_language_model/teach_answers", 3


def targets_misplaced(log: Log) -> Iterator[Finding]:
    passes = sum(seen.count for _, seen in log.of(TokenTargets))
    for targets, seen in log.of(TokenTargets):
        if seen.count >= _ENOUGH and 2 * seen.count > passes:
            evidence = f"In the {seen.count} passes that were compared, each target was the input id"
            if targets.shifts == {0}:
                fine = "the model should give its input back, as an autoencoder does"
                yield Finding(NOT_SHIFTED, targets.place, f"{evidence} in its own column.", _LESSON, fine)
            elif targets.shifts == {2}:
                mistake = WRONG_TARGET.because("Shift once. A model that takes `labels=` does that itself.")
                yield Finding(mistake, targets.place, f"{evidence} two columns on.", _LESSON, "it should skip a token")


def padding_scored(log: Log) -> Iterator[Finding]:
    mistake = PADDING_IS_TARGET.because("Set those targets to -100, or pass `ignore_index`.")
    counts = Counter[tuple]()
    for targets, seen in log.of(TokenTargets):
        counts[targets.place, targets.padding] += seen.count
    for (place, padding), count in counts.items():
        if padding is not None and count >= _ENOUGH:
            evidence = f"In {count} batches the rows of targets were filled up with the id {padding}, which was scored."
            yield Finding(mistake, place, evidence, "11_scale/collate", "the model should learn to write that filling")


RULES = [targets_misplaced, padding_scored]

"""Dropout and BatchNorm in the wrong mode."""

from collections.abc import Iterator
from dataclasses import replace

from autograder.checking.mistakes import Mistake
from autograder.diagnosis.events import Drift, DropoutForced, Log, Ran
from autograder.diagnosis.findings import Finding
from autograder.lessons.clinic.best import VALIDATED_IN_TRAINING
from autograder.lessons.mistakes import TRAINED_IN_EVAL

FROZEN_NORM_DRIFTS = Mistake(
    "frozen-norm-drifts",
    "A frozen BatchNorm still changes.",
    "Freezing does not stop its statistics. Call `eval()` on the frozen part, after each `model.train()`.",
)
_IN_TRAINING = replace(VALIDATED_IN_TRAINING, headline="The model is evaluated in training mode.")


def trained_in_eval_mode(log: Log) -> Iterator[Finding]:
    usually = {(ran.place, ran.model) for ran, _ in log.of(Ran) if ran.training and ran.used == "update"}
    for ran, seen in log.of(Ran):
        if ran.used == "update" and not ran.training and seen.count >= 2:
            evidence = f"From step {seen.first} on, line {ran.place.line} trained with {ran.layer} in eval mode."
            is_sure = ran.validated and (ran.place, ran.model) in usually
            yield Finding(
                TRAINED_IN_EVAL,
                ran.switched or ran.place,
                evidence,
                "08_clinic/keep_best",
                "" if is_sure else "you want those layers off",
            )


def evaluated_in_training_mode(log: Log) -> Iterator[Finding]:
    for ran, _ in log.of(Ran):
        if ran.used == "figure":
            evidence = f"`{ran.model}` ran with its {ran.layer} in training mode, and the result was only scored."
            yield Finding(
                _IN_TRAINING.because("Call `model.eval()` first."),
                ran.place,
                evidence,
                "08_clinic/keep_best",
                "you want that noise",
            )
    for forced, _ in log.of(DropoutForced):
        mistake = _IN_TRAINING.because("Pass `training=self.training`, or use `nn.Dropout`.")
        yield Finding(
            mistake,
            forced.place,
            "This dropout stays on while its module is in eval mode.",
            "08_clinic/keep_best",
            "you want that noise",
        )


def frozen_norm_drifts(log: Log) -> Iterator[Finding]:
    for drift, _ in log.of(Drift):
        evidence = f"{drift.layer} and all before it are frozen, but it runs in training mode, so its statistics move."
        yield Finding(
            FROZEN_NORM_DRIFTS,
            drift.place,
            evidence,
            "02_parameters/freeze_backbone",
            "they should adapt to the new data",
        )


RULES = [trained_in_eval_mode, evaluated_in_training_mode, frozen_norm_drifts]

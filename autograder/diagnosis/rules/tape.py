"""Training loops with `GradientTape`."""

from collections.abc import Iterator

from autograder.diagnosis.events import Log, MetricUse, ScoredInTraining, TapeCall, TapeConstant, TapeGradient, TapeLoss
from autograder.diagnosis.findings import Finding
from autograder.diagnosis.rules.losses import SQUASHED_TWICE
from autograder.lessons.gradient_tape.epochs import NEVER_RESET
from autograder.lessons.gradient_tape.mistakes import IN_TRAINING_MODE, NOT_IN_TRAINING_MODE, OUTSIDE_THE_TAPE
from autograder.lessons.gradient_tape.multitask import LOGITS_AS_PROBABILITIES
from autograder.lessons.gradient_tape.step_mistakes import PENALTIES_LEFT_OUT

_STEP = "07_gradient_tape/make_train_step"


def no_gradient(log: Log) -> Iterator[Finding]:
    # With several losses, each reaches only some of the variables.
    served = {one.name for one, _ in log.of(TapeGradient) if not one.is_none and one.ran != "off the tape"}
    for one, _ in log.of(TapeGradient):
        if one.name in served:
            continue
        if one.ran == "off the tape" and one.call:
            evidence = f"No tape is open here, and line {one.place.line} asks for the gradient of `{one.name}`."
            yield Finding(
                OUTSIDE_THE_TAPE.because("Move this into the `with` block of the tape."),
                one.call,
                evidence,
                _STEP,
                "" if one.is_none else "only a penalty should move it",
            )
        elif one.is_none:
            mistake = OUTSIDE_THE_TAPE.because(
                "Compute the whole loss inside the tape, with no NumPy, `argmax` or `stop_gradient` on the way."
            )
            yield Finding(
                mistake,
                one.place,
                f"The gradient of `{one.name}` is None every time, so it never trains.",
                _STEP,
                "" if one.ran == "on the tape" else "the loss should not depend on it",
            )


def term_off_the_tape(log: Log) -> Iterator[Finding]:
    mistake = OUTSIDE_THE_TAPE.because("Compute this term inside the `with` block of the tape.")
    for term, seen in log.of(TapeConstant):
        if seen.count >= 3:
            evidence = "A term of this sum was not recorded by the tape, so it moves nothing."
            yield Finding(mistake, term.place, evidence, _STEP, "it is there only to be printed")


def training_flag(log: Log) -> Iterator[Finding]:
    for call, _ in log.of(TapeCall):
        if call.idle and call.flag is not False:
            mistake = NOT_IN_TRAINING_MODE.because("Call it with `training=True`, and pass that on in your own `call`.")
            yield Finding(
                mistake,
                call.place,
                f"It is being trained, but its {call.idle} is off.",
                _STEP,
                "you turned that layer off" if call.flag else "",
            )
    for scored, _ in log.of(ScoredInTraining):
        mistake = IN_TRAINING_MODE.because("Call it with `training=False`.")
        yield Finding(
            mistake,
            scored.place,
            "No tape is open, and the output is only scored.",
            "07_gradient_tape/make_val_step",
            "you want that noise",
        )


def penalties_left_out(log: Log) -> Iterator[Finding]:
    is_read = any(call.has_penalties and call.read_penalties for call, _ in log.of(TapeCall))
    for call, _ in log.of(TapeCall):
        if call.has_penalties and not is_read:
            mistake = PENALTIES_LEFT_OUT.because(
                "Add `sum(model.losses)` to the loss, inside the tape and after this call."
            )
            yield Finding(
                mistake,
                call.place,
                "This model has regularizers or added losses, and the tape never saw `losses`.",
                _STEP,
            )


def logits_and_probabilities(log: Log) -> Iterator[Finding]:
    for loss, _ in log.of(TapeLoss):
        if loss.given == "logits" and not loss.from_logits:
            mistake = LOGITS_AS_PROBABILITIES.because("Build the loss with `from_logits=True`.")
            yield Finding(
                mistake,
                loss.place,
                "It gets raw scores, and clips them to the range from 0 to 1.",
                "07_gradient_tape/multitask_step",
            )
        elif loss.given == "probabilities" and loss.from_logits:
            yield Finding(
                SQUASHED_TWICE,
                loss.place,
                "The loss has `from_logits=True`, and gets probabilities.",
                "07_gradient_tape/multitask_step",
            )


def metrics_not_reset(log: Log) -> Iterator[Finding]:
    for metric, _ in log.of(MetricUse):
        if metric.reads >= 3 and not metric.resets:
            evidence = f"`{metric.name}` was read here {metric.reads} times, and never reset."
            yield Finding(
                NEVER_RESET.because("Call `reset_state()` at the start of each epoch."),
                metric.place,
                evidence,
                "07_gradient_tape/fit_loop",
                "you want the mean of the whole run",
            )


RULES = [no_gradient, term_off_the_tape, training_flag, penalties_left_out, logits_and_probabilities, metrics_not_reset]

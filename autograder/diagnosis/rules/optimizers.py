"""Optimizers that do not step, forget, or hold the wrong parameters."""

from collections import Counter
from collections.abc import Iterator

from autograder.checking.mistakes import Mistake
from autograder.diagnosis.events import Log, OptimizerSummary, Rebuilt, Untrained, Update
from autograder.diagnosis.findings import Finding
from autograder.lessons.mistakes import MOMENTUM_LOST, NOT_A_PARAMETER
from autograder.lessons.parameters.registering import LAYERS_NOT_REGISTERED
from autograder.lessons.parameters.replacing import HELD_TWICE, NEW_LAYER_NOT_TRAINED
from autograder.lessons.zero_grad.mistakes import NO_STEP

LEFT_OUT = Mistake(
    "parameter-left-out",
    "A trainable parameter is in no optimizer.",
    "Give it to the optimizer. To keep it fixed, call `requires_grad_(False)` on it.",
)
MADE_IN_FORWARD = Mistake(
    "layer-made-in-forward", "A layer is made anew in each forward pass.", "Make it once, in `__init__`."
)


def never_stepped(log: Log) -> Iterator[Finding]:
    # A run that was cut short may have been in the middle of its first group of batches.
    least = 3 if log.ending == "finished" else 100
    for optimizer, _ in log.of(OptimizerSummary):
        if not optimizer.steps and optimizer.waited >= least:
            evidence = (
                f"After {optimizer.waited} passes, the optimizer of line {optimizer.place.line} had made no step."
            )
            yield Finding(
                NO_STEP.because("Call `step()` after `backward()`."),
                optimizer.backward,
                evidence,
                "01_zero_grad/train_step",
            )


def rebuilt(log: Log) -> Iterator[Finding]:
    mistake = MOMENTUM_LOST.because("Make it once, before the loop. To change the rate, set it in `param_groups`.")
    for event, seen in log.of(Rebuilt):
        if seen.count >= 2:
            evidence = f"This line made {seen.count} more optimizers for the same weights, each with no state."
            yield Finding(
                mistake,
                event.place,
                evidence,
                "02_parameters/replace_layer",
                "you want these restarts" if event.after > 1 else "",
            )


def held_twice(log: Log) -> Iterator[Finding]:
    mistake = HELD_TWICE.because("Give each parameter to one optimizer, once.")
    for optimizer, _ in log.of(OptimizerSummary):
        if optimizer.twice:
            yield Finding(
                mistake,
                optimizer.place,
                f"It holds {optimizer.twice} twice, so each step moves that twice.",
                "02_parameters/replace_layer",
            )
    for update, seen in log.of(Update):
        if update.again and seen.count >= 3:
            evidence = f"Another optimizer has just applied the same gradient to {update.again}."
            yield Finding(mistake, update.step, evidence, "01_zero_grad/step_two_optimizers", "you want both updates")


def untrained(log: Log) -> Iterator[Finding]:
    absent = {optimizer.place for optimizer, _ in log.of(OptimizerSummary) if optimizer.absent and optimizer.steps}
    made = Counter[object]()
    for event, seen in log.of(Untrained):
        made[event.place] += seen.count
    for event, _ in log.of(Untrained):
        evidence, place = (
            f"{event.name} gets gradients, but no optimizer holds it, and it never moved.",
            event.place if any(event.place) else event.optimizer,
        )
        if event.why == "made in forward" and made[event.place] >= 6:
            yield Finding(
                MADE_IN_FORWARD,
                place,
                "Its weights are new and random each time, and no optimizer holds them.",
                "02_parameters/TiedStack",
            )
        elif event.why == "unregistered":
            mistake = LAYERS_NOT_REGISTERED.because(
                "Keep layers in an `nn.ModuleList` or `nn.ModuleDict`, and parameters in an `nn.ParameterList`."
            )
            yield Finding(
                mistake, place, f"{evidence} It is not among the model's `parameters()`.", "02_parameters/TiedStack"
            )
        elif event.why == "plain tensor":
            yield Finding(NOT_A_PARAMETER, place, evidence, "02_parameters/TiedStack")
        elif event.optimizer in absent or event.why == "made in forward":
            mistake = NEW_LAYER_NOT_TRAINED.because("Make the optimizer after the last change to the model.")
            more = " This optimizer holds parameters that the model does not use." if event.optimizer in absent else ""
            yield Finding(mistake, event.optimizer, evidence + more, "02_parameters/replace_layer")
        else:
            yield Finding(LEFT_OUT, event.optimizer, evidence, "02_parameters/freeze_backbone", "it should stay fixed")


RULES = [never_stepped, rebuilt, held_twice, untrained]

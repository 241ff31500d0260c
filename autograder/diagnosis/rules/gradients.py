"""Gradients that are kept, lost, mixed up or cut off."""

from collections.abc import Iterator
from dataclasses import replace

from autograder.checking.mistakes import GRAPH_CUT, Mistake
from autograder.diagnosis.events import DeadTerm, GraphKept, HooksAlive, Log, Starved, Update
from autograder.diagnosis.findings import Finding
from autograder.lessons.apply.linear_mistakes import HOOKS_PILE_UP
from autograder.lessons.mistakes import STALE_GRADIENTS
from autograder.lessons.precision.mistakes import GRAPH_KEPT
from autograder.lessons.zero_grad.mistakes import CLEARED_BEFORE_STEP

CLEARED_IN_WINDOW = Mistake(
    "cleared-while-accumulating",
    "Only the last batch of each group counts.",
    "Call `zero_grad()` once for each update, not once for each batch.",
)
LOSS_LEAKS = Mistake(
    "loss-leaks",
    "One optimizer also applies the gradient of another's loss.",
    "Clear each optimizer's gradients just before its own `backward()`.",
)
DEAD_TERM = Mistake(
    "dead-term",
    "A term of the loss is only a constant.",
    "Compute it from tensors that have their graph, with no `.item()`, `.data`, `detach()` or `torch.tensor(...)`.",
)
_KEPT = {
    "summed": "This sum holds the graph of every loss that was added to it.",
    "stored": "The losses of many earlier updates are all still stored somewhere, each with its graph.",
    "hooked": "The outputs that this hook got in many earlier updates are all still stored, each with its graph.",
    "grows": "This `backward()` goes back through earlier updates, and its graph is larger each time.",
}


def _is_usual(log: Log, update: Update, count: int) -> bool:
    """A batch that is skipped now and then is not."""
    return count >= 2 and 2 * count >= sum(seen.count for one, seen in log.of(Update) if one.step == update.step)


def stale_gradients(log: Log) -> Iterator[Finding]:
    for update, seen in log.of(Update):
        if update.stale and seen.count >= (3 if update.by_hand else 1):
            yield Finding(
                STALE_GRADIENTS.because("Call `zero_grad()` once for each update, on all that the optimizer holds."),
                update.place,
                f"Step {seen.first} used a gradient that an earlier step had already applied: nothing cleared the "
                f"`.grad` of {update.stale} between them. That happened in {seen.count} of {log.updates} steps.",
                "01_zero_grad/train_step",
            )


def cleared_too_soon(log: Log) -> Iterator[Finding]:
    for update, seen in log.of(Update):
        if update.cleared_at and _is_usual(log, update, seen.count):
            if update.is_empty:
                mistake = CLEARED_BEFORE_STEP.because("The order is `zero_grad()`, `backward()`, `step()`.")
                evidence = f"{seen.count} steps in line {update.step.line} found no gradient, so they learned nothing."
                yield Finding(mistake, update.cleared_at, evidence, "01_zero_grad/train_step")
            else:
                evidence = f"In {seen.count} updates, gradients from line {update.place.line} were cleared unused."
                yield Finding(CLEARED_IN_WINDOW, update.cleared_at, evidence, "01_zero_grad/accumulate")


def loss_leaks(log: Log) -> Iterator[Finding]:
    for update, seen in log.of(Update):
        if update.leaked and update.other and seen.count >= 2:
            evidence = (
                f"In step {seen.first}, {update.leaked} still had a gradient from line {update.other.line}, whose loss "
                "was for another optimizer."
            )
            yield Finding(LOSS_LEAKS, update.place, evidence, "01_zero_grad/gan_step")


def graph_cut(log: Log) -> Iterator[Finding]:
    mistake = GRAPH_CUT.because("Keep this value a tensor with its graph, from the layer to the loss.")
    for starved in (one for one, _ in log.of(Starved) if one.operation != "checkpoint"):
        how = (
            "it ran only under `no_grad`"
            if starved.operation == "no_grad"
            else f"`{starved.operation}` cuts its graph here"
        )
        is_sure = starved.operation != "no_grad" and log.ending == "finished"
        evidence = f"{starved.name} runs and is in an optimizer, but never got a gradient: {how}."
        yield Finding(
            mistake,
            starved.place,
            evidence,
            "02_parameters/freeze_backbone",
            "" if is_sure else "that part should stay fixed",
        )


def dead_term(log: Log) -> Iterator[Finding]:
    for term, seen in log.of(DeadTerm):
        if seen.count >= 3 and term.feeds_others:
            evidence = f"After this `{term.operation}`, a term reaches only parameters that its loss does not train."
            yield Finding(DEAD_TERM, term.place, evidence, "01_zero_grad/gan_step", "it is there only to be printed")
        elif seen.count >= 3:
            evidence = f"`{term.operation}` cuts this value's graph. Added to the loss, it moves nothing."
            yield Finding(DEAD_TERM, term.place, evidence, "01_zero_grad/train_step", "it is there only to be printed")


def graph_kept(log: Log) -> Iterator[Finding]:
    for kept, seen in log.of(GraphKept):
        if kept.how != "summed" or seen.count >= 5:
            lesson = "05_hooks/capture_activations" if kept.how == "hooked" else "01_zero_grad/train_epoch"
            yield Finding(
                GRAPH_KEPT,
                kept.place,
                _KEPT[kept.how],
                lesson,
                "" if kept.how == "grows" else "a later `backward()` needs them",
            )


def hooks_pile_up(log: Log) -> Iterator[Finding]:
    mistake = replace(
        HOOKS_PILE_UP, headline="Hooks pile up.", why="Register it once, or call `remove()` on its handle."
    )
    for hooks, seen in log.of(HooksAlive):
        evidence = (
            f"This line has put {hooks.count + seen.count - 1} hooks on one module or tensor, and they all still run."
        )
        yield Finding(mistake, hooks.place, evidence, "05_hooks/capture_activations")


RULES = [stale_gradients, cleared_too_soon, loss_leaks, graph_cut, dead_term, graph_kept, hooks_pile_up]

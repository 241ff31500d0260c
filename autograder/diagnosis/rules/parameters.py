"""Freezing that does not freeze, and saving or loading that does nothing."""

from collections.abc import Iterator
from dataclasses import replace

from autograder.checking.mistakes import Mistake
from autograder.diagnosis.events import Aliased, DeadProduct, FlagIgnored, Load, Log, Update
from autograder.diagnosis.findings import Finding
from autograder.lessons.clinic.fine_tuning import FROZEN_WEIGHTS_MOVE
from autograder.lessons.mistakes import STARTS_DEAD
from autograder.lessons.parameters.loading import NOTHING_LOADED
from autograder.lessons.parameters.saving import MODEL_ALIASED

FLAG_IGNORED = Mistake(
    "flag-ignored",
    "This attribute is not the flag that PyTorch reads.",
    "Call `requires_grad_(...)` on the module or the parameter. A wrong name then raises an error.",
)


def frozen_moves(log: Log) -> Iterator[Finding]:
    mistake = replace(
        FROZEN_WEIGHTS_MOVE,
        headline="A frozen parameter still moves.",
        why="Set its `.grad` to None when you freeze it, and clear with `set_to_none=True`.",
    )
    for update, seen in log.of(Update):
        if update.frozen and seen.count >= 2:
            evidence = (
                f"{update.frozen} has `requires_grad=False`, but it kept a `.grad`, so {seen.count} steps moved it."
            )
            yield Finding(mistake, update.step, evidence, "01_zero_grad/freeze_mid_run")


def flag_ignored(log: Log) -> Iterator[Finding]:
    for flag, _ in log.of(FlagIgnored):
        result = "is still frozen" if flag.value else "still trains"
        evidence = f"This only made a new attribute `{flag.attribute}`, and {flag.name} {result}."
        yield Finding(FLAG_IGNORED, flag.place, evidence, "02_parameters/freeze_backbone")


def snapshot_aliased(log: Log) -> Iterator[Finding]:
    mistake = MODEL_ALIASED.because("Keep `copy.deepcopy(model.state_dict())`.")
    for snapshot, _ in log.of(Aliased):
        evidence = f"It shares the model's memory, so it held the latest weights when it was {snapshot.use}."
        yield Finding(
            mistake,
            snapshot.place,
            evidence,
            "02_parameters/snapshot",
            "" if snapshot.use == "restored" else "you want the latest weights",
        )


def nothing_loaded(log: Log) -> Iterator[Finding]:
    mistake = NOTHING_LOADED.because("Make the keys match, and look at what `load_state_dict` returns.")
    loaded = {load.model for load, _ in log.of(Load) if load.matched}
    for load, _ in log.of(Load):
        if load.model not in loaded:
            keys = (
                f" It has keys such as `{load.unexpected}`, and the model has `{load.missing}`."
                if load.unexpected
                else ""
            )
            yield Finding(
                mistake,
                load.place,
                f"No entry from the checkpoint reached the model.{keys}",
                "02_parameters/load_checkpoint",
                "" if load.missing else "you meant to load the model's own values",
            )


def starts_dead(log: Log) -> Iterator[Finding]:
    for product, _ in log.of(DeadProduct):
        evidence = f"Both factors of this product were all zeros in each of the first {product.updates} updates."
        fine = "this part is switched off for now, and something else will move one of them"
        yield Finding(STARTS_DEAD, product.place, evidence, "12_language_model/add_lora", fine)


RULES = [frozen_moves, flag_ignored, snapshot_aliased, nothing_loaded, starts_dead]

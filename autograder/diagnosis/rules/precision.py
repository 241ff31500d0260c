"""An `autocast` block that ends too late, weights with too few digits, and rounding in the graph."""

from collections.abc import Iterator

from autograder.checking.mistakes import Mistake
from autograder.diagnosis.events import BackwardInAutocast, Flattened, Log, OldCopy, Rounding
from autograder.diagnosis.findings import Finding
from autograder.lessons.memory.common import ROUNDING_STOPS_GRADIENT
from autograder.lessons.precision.watching import BACKWARD_INSIDE, STEP_INSIDE

UPDATES_ROUND_AWAY = Mistake(
    "updates-round-away",
    "Most updates are too small for 16-bit weights.",
    "Keep the weights in float32 and use `autocast`, or give the optimizer float32 master weights.",
)


def block_too_long(log: Log) -> Iterator[Finding]:
    copies = [(copy, seen) for copy, seen in log.of(OldCopy) if seen.count >= 2]
    for copy, seen in copies:
        evidence = f"{seen.count} later passes used the copy of {copy.name} from before this step, not its new value."
        yield Finding(STEP_INSIDE, copy.place, evidence, "09_precision/autocast_step")
    for backward, seen in log.of(BackwardInAutocast) if not copies else ():
        if seen.count >= 2:
            evidence = f"`autocast` was on in {seen.count} backward passes."
            fine = "no part of the model or the loss needs float32"
            yield Finding(BACKWARD_INSIDE, backward.place, evidence, "09_precision/autocast_step", fine)


def updates_round_away(log: Log) -> Iterator[Finding]:
    for place, dtype in {(event.place, event.dtype): None for event, _ in log.of(Rounding)}:
        shares = [one.share for one, seen in log.of(Rounding) if one.place == place for _ in range(seen.count)]
        if len(shares) >= 10 and min(shares) >= 0.5:
            evidence = (
                f"The optimizer holds {dtype} weights. In each of {len(shares)} steps that were measured, about "
                f"{min(shares):.0%} or more of those with a gradient did not move."
            )
            fine = "your optimizer keeps what is rounded off, or the rate is still warming up"
            yield Finding(UPDATES_ROUND_AWAY, place, evidence, "09_precision/master_update", fine)


def rounding_stops_gradient(log: Log) -> Iterator[Finding]:
    for flat, seen in log.of(Flattened):
        # Only the first passes are looked at. A few zeros may have another cause, such as a layer that starts at 0.
        if seen.count >= max(3, min(log.backwards, 30) // 2):
            evidence = f"{flat.name} got only zeros in {seen.count} backward passes, through this `{flat.operation}`."
            yield Finding(ROUNDING_STOPS_GRADIENT, flat.place, evidence, "10_memory/quantise", "it should stay fixed")


RULES = [block_too_long, updates_round_away, rounding_stops_gradient]

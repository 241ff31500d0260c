"""DDP that does not exchange gradients or does so too often, and a sampler that repeats itself."""

from collections.abc import Iterator

from autograder.diagnosis.events import Exchange, Log, SameOrder
from autograder.diagnosis.findings import Finding
from autograder.lessons.mistakes import FORWARD_OUTSIDE, OWN_GRADIENTS, SAME_EVERY_EPOCH

_ALONE = {
    "bypassed": ("no forward pass went through DDP", "Call the wrapper, not the model inside it."),
    "switched off": ("every forward pass ran in `no_sync()`", "Run an update's last pass outside `no_sync()`."),
}


def gradients_not_shared(log: Log) -> Iterator[Finding]:
    for exchange, seen in log.of(Exchange):
        if exchange.how in _ALONE and seen.count >= 2:
            cause, repair = _ALONE[exchange.how]
            evidence = f"For {seen.count} updates of a model in DDP, {cause}."
            fine = "you average the gradients or the weights yourself"
            yield Finding(OWN_GRADIENTS.because(repair), exchange.place, evidence, "11_scale/accumulate_ddp", fine)


def forward_outside_no_sync(log: Log) -> Iterator[Finding]:
    for exchange, seen in log.of(Exchange):
        if exchange.how == "in no_sync" and seen.count >= 2:
            evidence = f"{seen.count} backward passes inside `no_sync()` exchanged their gradients."
            yield Finding(FORWARD_OUTSIDE, exchange.place, evidence, "11_scale/accumulate_ddp", "time does not matter")


def same_order(log: Log) -> Iterator[Finding]:
    mistake = SAME_EVERY_EPOCH.because("Call `sampler.set_epoch(epoch)` before each epoch.")
    for order, seen in log.of(SameOrder):
        evidence = f"A `DistributedSampler` that shuffles ran {seen.count + 1} times with its `epoch` at {order.epoch}."
        yield Finding(mistake, order.place, evidence, "11_scale/shard", "you want the same batches each time")


RULES = [gradients_not_shared, forward_outside_no_sync, same_order]

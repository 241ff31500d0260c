"""Losses and shapes that compute something else than was meant."""

from collections.abc import Iterator

from autograder.checking.mistakes import Mistake
from autograder.diagnosis.events import AllPairs, Log, Mixed, Normalised, Window
from autograder.diagnosis.findings import Finding
from autograder.lessons.gather.log_probs import SOFTMAX_AXIS
from autograder.lessons.mistakes import ALL_PAIRS, NO_LOGARITHM

SQUASHED_TWICE = Mistake(
    "squashed-twice",
    "Probabilities go where raw scores are wanted.",
    "Pass the scores on as they are. The second function applies its own softmax or sigmoid.",
)
NOT_LOG_PROBABILITIES = Mistake(
    "not-log-probabilities", "`nll_loss` gets raw scores.", "Use `cross_entropy`, or apply `log_softmax` first."
)
SAMPLES_MIXED = Mistake(
    "samples-mixed",
    "Each sample's output depends on other samples.",
    "`view` and `reshape` never move an axis. Use `permute` or `transpose` first.",
)
WINDOW_WEIGHTS = Mistake(
    "accumulation-weights",
    "The batches of one update do not add up to their mean.",
    "Multiply each mean loss by its share of the samples in this update.",
)
_TWICE = {
    "softmax": ("cross_entropy", "log_softmax", "softmax", "logsumexp"),
    "sigmoid": ("binary_cross_entropy_with_logits", "sigmoid", "cross_entropy"),
}
_SEQUENCES = {"lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward"}


def all_pairs(log: Log) -> Iterator[Finding]:
    for pairs, _ in log.of(AllPairs):
        size = pairs.size or "N"
        evidence = f"The shapes ({size}, 1) and ({size},) were broadcast to ({size}, {size}), which was then averaged."
        mistake = ALL_PAIRS.because("Give both the same shape first, as with `squeeze(1)`.")
        yield Finding(
            mistake,
            pairs.place,
            evidence,
            "04_gather/q_loss",
            "" if pairs.in_loss and pairs.is_target else "you want all pairs",
        )


def squashed_twice(log: Log) -> Iterator[Finding]:
    for event, _ in log.of(Normalised):
        evidence = f"The result of this `{event.first}` goes into `{event.then}`."
        if event.then in _TWICE.get(event.first, ()):
            is_sure = (event.first, event.then) in (
                ("softmax", "cross_entropy"),
                ("sigmoid", "binary_cross_entropy_with_logits"),
            )
            yield Finding(
                SQUASHED_TWICE,
                event.place,
                evidence,
                "04_gather/sequence_log_probs",
                "" if is_sure else "you want the flatter result",
            )
        elif event.first == "softmax" and event.then in ("nll_loss", "kl_div"):
            yield Finding(
                NO_LOGARITHM,
                event.place,
                evidence,
                "04_gather/sequence_log_probs",
                "" if event.then == "kl_div" else "you want to raise the probability itself",
            )
        elif event.first == "linear":
            yield Finding(
                NOT_LOG_PROBABILITIES,
                event.place,
                "They come straight from a linear layer, so the loss has no lower limit.",
                "04_gather/sequence_log_probs",
            )


def wrong_axis(log: Log) -> Iterator[Finding]:
    mistake = SOFTMAX_AXIS.because("Give `dim` the axis of the classes or features.")
    for event, _ in log.of(Normalised):
        if event.axis and event.classes and event.axis != event.classes:
            evidence = f"`{event.first}` runs along axis {event.axis}, and the classes are on {event.classes}."
            yield Finding(mistake, event.place, evidence, "03_nan_recovery/masked_log_softmax")
    for mixed, _ in log.of(Mixed):
        if mixed.operation in ("softmax", "log_softmax", "normalize"):
            evidence = f"This `{mixed.operation}` runs across the batch, so each sample's output depends on the others."
            yield Finding(
                mistake,
                mixed.place,
                evidence,
                "03_nan_recovery/masked_log_softmax",
                "the rows are one set, and no batch",
            )


def samples_mixed(log: Log) -> Iterator[Finding]:
    for mixed, _ in log.of(Mixed):
        evidence = f"When one sample was changed, the output of others changed. That starts at this `{mixed.operation}`"
        if mixed.operation in ("view", "reshape"):
            yield Finding(
                SAMPLES_MIXED, mixed.place, f"{evidence}, from {mixed.before} to {mixed.after}.", "04_gather/last_token"
            )
        elif mixed.operation in _SEQUENCES and len(mixed.before) == 3:
            mistake = SAMPLES_MIXED.because("Build the layer with `batch_first=True`.")
            yield Finding(
                mistake,
                mixed.place,
                f"{evidence}, which takes the first axis for time.",
                "04_gather/last_token",
                "the first axis is time",
            )


def accumulation_weights(log: Log) -> Iterator[Finding]:
    windows = list(log.of(Window))
    for window, _ in windows:
        alike = [(other, seen) for other, seen in windows if other.place == window.place]
        total, full = sum(seen.count for _, seen in alike), max((other for other, _ in alike), key=lambda one: one.size)
        if window.ignores_sizes and 2 * sum(seen.count for other, seen in alike if other.ignores_sizes) > total:
            evidence, fine = (
                "Batches with different numbers of samples or tokens get the same weight.",
                "each batch should count the same",
            )
        elif window is full and window.total in (window.size, float(f"{1 / window.size:.3g}")):
            evidence, fine = (
                f"{window.size} mean losses are added with weights that sum to {window.total:g}, not 1.",
                "the learning rate allows for that",
            )
        elif full.total == 1 and window.total < 0.99:
            evidence, fine = (
                f"A shorter group of {window.size} batches has weights that sum to {window.total:g}, not 1.",
                "it should count for less",
            )
        else:
            continue
        yield Finding(WINDOW_WEIGHTS, window.place, evidence, "01_zero_grad/accumulate", fine)


RULES = [all_pairs, squashed_twice, wrong_axis, samples_mixed, accumulation_weights]

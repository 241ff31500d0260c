"""evaluate: the ranks share a validation set, and every sample counts once."""

from collections import Counter
from dataclasses import replace

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, expect_unchanged, new_exercise
from autograder.checking.compare import describe
from autograder.checking.expectations import otherwise
from autograder.checking.raised import explain
from autograder.checking.verdict import CaseFailed
from autograder.lessons.mistakes import RESULTS_ROUNDED
from autograder.lessons.scale.mistakes import (
    COLLECTIVE_ERRORS,
    ONLY_RANK_ZERO,
    OUT_OF_STEP,
    RANKS_WEIGHED_EQUALLY,
    RESULT_OF_ONE_RANK,
)
from autograder.lessons.scale.replicas import expect_python_number, rounded
from autograder.lessons.scale.simulation import OnTheCpu, on_ranks

SCORED_TWICE = Mistake(
    "sample-scored-twice",
    "A sample is scored more than once.",
    "`DistributedSampler` repeats samples to make the shards equal. Here the shards may be unequal: score each "
    "sample with one call, on one rank.",
)
NEVER_SCORED = Mistake(
    "sample-never-scored",
    "A sample is not scored by any rank.",
    "Training may leave a remainder out. An evaluation that does so changes with the number of ranks.",
)
NOT_SHARED = Mistake(
    "work-not-shared",
    "One rank scores all the samples.",
    "That takes as long as with one process. Let each rank score only its own part.",
)
EMPTY_RANK = Mistake(
    "rank-without-samples-fails",
    "Your code needs every rank to have a sample.",
    "A rank may have no samples, and so no scores and no mean of its own. Start from zeros, "
    "add up over the ranks first, and divide last.",
)
_UNEQUAL = OUT_OF_STEP.because(
    "The ranks have different numbers of samples, so no collective may be inside the loop over them. A rank with no "
    "samples must make the same call, with the same dtype: `torch.tensor(0)` is int64, and `torch.tensor(0.0)` is not."
)

evaluate = new_exercise(
    "evaluate",
    [
        "A slice with a step gives each rank its part of `samples`. The parts may differ in length.",
        "A mean cannot be combined over the ranks without its count. Two sums can.",
        "Keep the sum of the losses and the sum of the counts in one float tensor. `all_reduce` it once, after the "
        "loop, and divide.",
    ],
    COLLECTIVE_ERRORS,
    kind=OnTheCpu,
)


def _check(answer: Answer, draw: Draw, count: int, size: int, repeats: int = 0) -> None:
    """After `count` different samples, the list has its first one `repeats` times more."""
    places = [*range(count), *[0] * repeats]
    lengths = draw.shuffled(range(1, count + 1))
    samples = [f"story {count - place}" for place in range(count)]
    losses = [length * (draw.number(0, 0.5) + length / 7) * (place != 2) for place, length in enumerate(lengths)]
    scored: list[list[int]] = [[] for _ in range(size)]

    def work(rank: int) -> object:
        def score(sample: str) -> tuple[float, int]:
            is_sample = isinstance(sample, str) and sample in samples
            expect(is_sample, f"`score` got {describe(sample)}, which is not one of `samples`.")
            scored[rank].append(place := samples.index(sample))
            return losses[place], lengths[place]

        with expect_unchanged(samples=(own := [samples[place] for place in places])):
            return answer(score, own)

    results = on_ranks(size, work, _UNEQUAL)
    given, times = f"There are {len(places)} samples and {size} ranks.", Counter(sum(scored, []))
    for rank, own in enumerate(scored):
        has_all = Counter(own) >= Counter(places)
        expect(not has_all or len(places) < size, f"{given} Rank {rank} scores them all.", NOT_SHARED)
    for place, wanted in Counter(places).items():
        evidence = f"{given} The sample {samples[place]!r} is scored {times[place]} times; it should be {wanted}."
        expect(times[place] <= wanted, evidence, SCORED_TWICE)
        expect(times[place] == wanted, evidence, NEVER_SCORED)
    right = sum(losses[place] for place in places) / sum(lengths[place] for place in places)
    means = [sum(losses[i] for i in own) / max(1, sum(lengths[i] for i in own)) for own in scored]
    for rank, result in enumerate(results):
        expect_python_number(result, rank)
        mistakes: dict[Mistake, object] = {RESULTS_ROUNDED: rounded(right, result)}
        if count > size:
            mistakes |= {RESULT_OF_ONE_RANK: means[rank], RANKS_WEIGHED_EQUALLY: sum(means) / size}
        with otherwise(ONLY_RANK_ZERO if rank else None):
            what = f"the result of rank {rank}"
            expect_close(result, right, what, given=given, mistakes={} if rank else mistakes, tolerance=1e-5)


@evaluate.case("two ranks share the samples, and both return the mean loss of a token")
def even(answer: Answer, draw: Draw) -> None:
    _check(answer, draw, 6, 2)
    _check(answer, draw, 2, 2)


@evaluate.case("each sample counts once when the samples do not divide evenly")
def uneven(answer: Answer, draw: Draw) -> None:
    _check(answer, draw, 8, 3)
    _check(answer, draw, 2, 2, repeats=1)
    _check(answer, draw, 1, 2, repeats=2)


@evaluate.case("there may be fewer samples than ranks")
def few(answer: Answer, draw: Draw) -> None:
    try:
        _check(answer, draw, 2, 4)
        _check(answer, draw, 1, 2)
    except (ZeroDivisionError, ValueError, IndexError) as error:
        _check(answer, draw, 4, 4)  # If this passes, the empty ranks were the cause.
        raise CaseFailed(replace(explain(error, evaluate), mistake=EMPTY_RANK)) from None

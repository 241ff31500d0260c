"""shard: which samples a rank trains on in an epoch."""

import pickle
import random
from collections import Counter
from itertools import combinations, pairwise

import numpy as np
import torch

from autograder.checking import Answer, Draw, Mistake, expect, expect_type, new_exercise
from autograder.checking.compare import describe
from autograder.lessons.mistakes import NOT_PYTHON_NUMBERS, SAME_EVERY_EPOCH
from autograder.lessons.scale.simulation import OnTheCpu, as_another_process

UNEQUAL = Mistake(
    "shards-unequal",
    "The ranks get different numbers of samples.",
    "One rank may then have a batch more, and wait in `backward()` for ranks that have finished. Leave the last "
    "`size % world_size` samples of the shuffled order out.",
)
FILLED_UP = Mistake(
    "shards-filled-up",
    "The shards are filled up with repeated samples.",
    "`DistributedSampler` does that unless you pass `drop_last=True`. This exercise leaves the remainder out.",
)
ALL_DROPPED = Mistake(
    "shards-empty",
    "The ranks get no samples when `size` divides evenly.",
    "If you drop the remainder with `order[:-remainder]`, a remainder of 0 gives `order[:0]`.",
)
SAME_SHARD = Mistake(
    "same-shard-on-every-rank",
    "Every rank gets the same samples.",
    "Then more ranks only repeat the same work. `rank` must choose the part of the order.",
)
OVERLAP = Mistake(
    "shards-overlap",
    "Two ranks get the same sample.",
    "The parts fit together only if every rank cuts them from the same order. So `rank` must not change the shuffle, "
    "and the parts must not overlap.",
)
NOT_REPEATABLE = Mistake(
    "shuffle-not-repeatable",
    "The same arguments give different orders.",
    "Each process has its own global generator, so the ranks would shuffle differently. Shuffle with a new generator "
    "that you seed from the arguments. The `hash` of a string differs between processes too.",
)
GLOBAL_GENERATOR = Mistake(
    "global-generator-changed",
    "Your code changes a global random generator.",
    "Dropout and other code draw from it. If it is seeded alike on every rank, they all draw the same noise. Make a "
    "generator of your own, such as `torch.Generator()`.",
)
NOT_SHUFFLED = Mistake(
    "samples-not-shuffled",
    "A rank gets its samples in a regular order.",
    "Data is often sorted, by class or by length, so such batches are not typical of it. Shuffle all the indices.",
)
SEED_IGNORED = Mistake(
    "seed-ignored",
    "Two seeds give the same order.",
    "The generator's seed must change with `seed`, in every epoch.",
)
KEEPS_ITS_SAMPLES = Mistake(
    "rank-keeps-its-samples",
    "A rank's samples come from the same part of the dataset in every epoch.",
    "Shuffle all the indices first, and cut the rank's part from that order.",
)
SAME_LEFT_OUT = Mistake(
    "same-samples-left-out",
    "The same samples are left out in every epoch.",
    "The model never sees them. Shuffle all `size` indices, and drop the remainder afterwards.",
)
_NOT_INTS = NOT_PYTHON_NUMBERS.because("`.tolist()` gives a list of plain ints.")

shard = new_exercise(
    "shard",
    [
        "The ranks do not talk here. Each must work out the same order of all the samples, and take its own part.",
        "`torch.Generator().manual_seed(n)` is a generator of your own, and `torch.randperm` takes it as `generator=`. "
        "Which of the arguments may go into `n`?",
        "Seed with the sum of `seed` and `epoch`. Shorten the order to a multiple of `world_size`, and take every "
        "`world_size`-th index, starting at `rank`.",
    ],
    kind=OnTheCpu,
)


def _global_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _indices(answer: Answer, size: int, *arguments: int) -> list[int]:
    result = answer(size, *arguments)
    is_array = isinstance(result, torch.Tensor | np.ndarray)
    expect(not is_array, f"The result is {describe(result)}; it should be a list.", _NOT_INTS)
    expect_type(result, list)
    for index in result:
        evidence = f"The list holds {describe(index)}; it should hold only ints."
        expect(isinstance(index, int), evidence, _NOT_INTS)
        expect(0 <= index < size, f"With `size={size}`, the list holds the index {index}.")
    indices = list(result)
    result.clear()  # The list is the caller's, so a later call must not depend on it.
    return indices


def _shards(answer: Answer, size: int, world_size: int, seed: int, epoch: int) -> list[list[int]]:
    return [_indices(answer, size, rank, world_size, seed, epoch) for rank in range(world_size)]


def _expect_a_split(answer: Answer, size: int, world_size: int, seed: int, epoch: int) -> None:
    shards, given = _shards(answer, size, world_size, seed, epoch), f"With {size} samples and {world_size} ranks"
    with as_another_process(answer):
        is_repeatable = shards == _shards(answer, size, world_size, seed, epoch)
    expect(is_repeatable, f"{given}, another process gets another list.", NOT_REPEATABLE)
    lengths, counts = [len(one) for one in shards], Counter(index for one in shards for index in one)
    evidence = f"{given}, the lists have the lengths {lengths}; each should have {size // world_size}."
    expect(len(set(lengths)) == 1, evidence, UNEQUAL)
    is_filled_up = size % world_size and lengths[0] == size // world_size + 1 and len(counts) == size
    expect(lengths[0] or size % world_size or not size, evidence, ALL_DROPPED)
    expect(lengths[0] == size // world_size, evidence, FILLED_UP if is_filled_up else None)
    for index, count in counts.most_common(1):
        owners = [rank for rank, one in enumerate(shards) if index in one]
        mistake = SAME_SHARD if all(set(one) == set(shards[0]) for one in shards) else OVERLAP
        expect(len(owners) == 1, f"{given}, the ranks {owners} all get sample {index}.", mistake)
        expect(count == 1, f"{given}, rank {owners[0]} gets sample {index} {count} times.")


@shard.case("the ranks get equal parts of the samples, and no sample twice")
def splits(answer: Answer, draw: Draw) -> None:
    _expect_a_split(answer, 2 * draw.integer(15, 20), 2, draw.integer(1, 99), 1)


@shard.case("a remainder is left out, and any number of samples and ranks works")
def remainder(answer: Answer, draw: Draw) -> None:
    for size, world_size in [(3 * draw.integer(10, 15) + 2, 3), (21, 4), (7, 1), (2, 3), (0, 2)]:
        _expect_a_split(answer, size, world_size, draw.integer(1, 99), draw.integer(0, 9))
    _expect_a_split(answer, 2, 2, 999, 999)


def _is_like(first: list[int], second: list[int]) -> bool:
    """Two shuffles of this length share a few neighbours. A rotation of one shares nearly all."""
    return len(set(pairwise(first)) & set(pairwise(second))) > len(first) / 2


def _expect_new_shuffles(answer: Answer, world_size: int, pairs: list[tuple[int, int]]) -> None:
    """The `pairs` of a seed and an epoch differ in just one of the two."""
    size, by_epoch = 122, pairs[0][0] == pairs[1][0]
    runs = [_shards(answer, size, world_size, *pair) for pair in pairs]
    for rank, orders in enumerate(zip(*runs, strict=True)):
        for order in orders:
            steps = {second - first for first, second in pairwise(order)}
            expect(order, f"With {size} samples and `world_size={world_size}`, rank {rank} gets none.")
            is_regular = len(steps) < len(order) / 4 or order == sorted(order)
            expect(not is_regular, f"Rank {rank}'s list starts with {order[:6]}.", NOT_SHUFFLED)
        reached = len(set().union(*orders))
        keeps = by_epoch and world_size > 1 and reached <= size // world_size + size % world_size
        for (early, first), (late, second) in combinations(zip(pairs, orders, strict=True), 2):
            both = f"With `world_size={world_size}`, the `(seed, epoch)` pairs {early} and {late} give rank {rank}"
            expect(first != second, f"{both} the same list.", SAME_EVERY_EPOCH if by_epoch else SEED_IGNORED)
            expect(not keeps, f"In all the epochs, rank {rank} gets {reached} of {size} samples.", KEEPS_ITS_SAMPLES)
            expect(set(first) != set(second) or world_size == 1, f"{both} the same samples.")
            expect(not _is_like(first, second), f"{both} lists in which most samples have the same neighbours.")
    # Four fair shuffles all leave the same two samples out less than once in 10 ** 11 runs.
    unseen = sorted(set(range(size)).difference(*(own for shards in runs for own in shards)))
    evidence = f"With {size} samples, no rank gets {unseen} for any of the `(seed, epoch)` pairs {pairs}."
    expect(not unseen or len(unseen) != size % world_size, evidence, SAME_LEFT_OUT if by_epoch else None)


@shard.case("each epoch and each seed has its own shuffle of all the samples")
def reshuffles(answer: Answer, draw: Draw) -> None:
    seed = draw.integer(4, 99)
    for one, epochs in [(0, (0, 1, 2, 3)), (seed, (0, 1, 100, 512))]:
        _expect_new_shuffles(answer, 3, [(one, epoch) for epoch in epochs])
    for epoch, seeds in [(0, (0, 1, seed, seed + 1)), (1, (0, 1, 100, 512))]:
        _expect_new_shuffles(answer, 3, [(one, epoch) for one in seeds])
    _expect_new_shuffles(answer, 1, [(seed, 0), (seed, 1)])


@shard.case("the global random generators play no part")
def own_generator(answer: Answer, draw: Draw) -> None:
    seed, before = draw.integer(1, 99), _global_states()
    first = _indices(answer, 40, 1, 2, seed, 3)
    after = _global_states()
    random.random(), np.random.random(), torch.rand(1)
    expect(first == _indices(answer, 40, 1, 2, seed, 3), "A second call gives another list.", NOT_REPEATABLE)
    expect(before == after, "After the call, a global generator is in another state.", GLOBAL_GENERATOR)

"""seed_worker: every worker of every rank draws its own noise."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data._utils import worker

from autograder.checking import Answer, Draw, Mistake, expect, expect_type, fail, new_exercise
from autograder.lessons.scale.dice import Dice
from autograder.lessons.scale.replicas import expect_nothing_returned
from autograder.lessons.scale.simulation import OnTheCpu, as_another_process

NOT_RESEEDED = Mistake(
    "dataset-generator-untouched",
    "The dataset's generator is still the copy that the worker began with.",
    "`np.random.seed` and `torch.manual_seed` do not reach it. Assign a new generator to the `rng` of "
    "`get_worker_info().dataset`.",
)
SAME_IN_WORKERS = Mistake(
    "same-noise-in-each-worker",
    "Two workers of one rank draw the same numbers.",
    "The seed must hold something that differs between the workers. `get_worker_info().seed` does.",
)
SAME_IN_EPOCHS = Mistake(
    "same-noise-in-each-epoch",
    "A worker draws the same numbers in every epoch.",
    "`worker_id` and `rank` are the same in every epoch, and so is the copy of the old generator. "
    "`get_worker_info().seed` is new each time.",
)
SAME_IN_RANKS = Mistake(
    "same-noise-on-each-rank",
    "A worker draws the same numbers as the worker with its id on another rank.",
    "Ranks that call `torch.manual_seed` with the same number give their workers the same seeds. Use `rank` too.",
)
SEEDS_COLLIDE = Mistake(
    "worker-seeds-collide",
    "Workers with different ids on different ranks get the same seed.",
    "A worker's seed already has its id added. With `seed + rank`, worker 1 of rank 0 equals worker 0 of rank 1. "
    "Give `default_rng` a list of the numbers, not their sum.",
)
STREAMS_OVERLAP = Mistake(
    "worker-streams-overlap",
    "Two workers draw the same sequence of numbers, one a little ahead of the other.",
    "Skipping some numbers only moves the start. Give each worker a seed of its own.",
)
NOT_REPEATABLE = Mistake(
    "worker-noise-not-repeatable",
    "A second run of the same program draws other numbers.",
    "With no seed, or one from the clock, the process or the `hash` of a string, a run cannot be repeated. Start "
    "from the worker's seed.",
)
SEED_TOO_LARGE = Mistake(
    "seed-too-large",
    "A seed is too large for the function that gets it.",
    "A worker's seed has up to 63 bits. `np.random.seed` takes only 32. `np.random.default_rng` takes any number.",
)
NO_SEED_METHOD = Mistake(
    "generator-has-no-seed-method",
    "A NumPy `Generator` has no method that seeds it again.",
    "Make a new one with `np.random.default_rng`, and assign it to the dataset's `rng`.",
)
# By whether the epoch, the rank and the id differ between two workers that draw the same.
_REPEATS: dict[tuple[bool, ...], Mistake] = {
    (False, False, True): SAME_IN_WORKERS,
    (False, True, False): SAME_IN_RANKS,
    (False, True, True): SEEDS_COLLIDE,
    (True, False, False): SAME_IN_EPOCHS,
}

seed_worker = new_exercise(
    "seed_worker",
    [
        "`get_worker_info()` has the worker's own copy of the dataset, and its seed. In what does that seed differ "
        "already, and in what does it not?",
        "The seed is a number for the epoch, plus `worker_id`. What happens if you add `rank` to it?",
        "`np.random.default_rng` also takes a list of integers, and lists that differ give unrelated streams.",
    ],
    {
        SEED_TOO_LARGE: "Seed must be between 0 and",
        NO_SEED_METHOD: "Generator' object has no attribute '(manual_)?seed",
    },
    kind=OnTheCpu,
)


@contextmanager
def as_worker(dataset: Dice, base_seed: int, worker_id: int, workers: int) -> Iterator[None]:
    """Does what a DataLoader does in a new worker before it calls `worker_init_fn`."""
    seed = base_seed + worker_id
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    np.random.seed(worker._generate_state(base_seed, worker_id))
    info = worker.WorkerInfo(id=worker_id, num_workers=workers, seed=seed, dataset=dataset)
    with patch.object(worker, "_worker_info", info):
        yield


def _noise(answer: Answer, base_seed: int, worker_id: int, rank: int, workers: int = 2, draws: int = 1) -> np.ndarray:
    dataset = Dice()
    old, state = dataset.rng, dataset.rng.bit_generator.state
    with as_worker(dataset, base_seed, worker_id, workers):
        result = answer(worker_id, rank)
    is_untouched = dataset.rng is old and old.bit_generator.state == state
    expect(not is_untouched, "`dataset.rng` draws what it would have drawn without your function.", NOT_RESEEDED)
    noise = expect_type(dataset.rng, np.random.Generator, "`dataset.rng`").random(draws)
    expect_nothing_returned([result])
    return noise


def _base_seed(draw: Draw) -> int:
    return draw.integer(2**60, 2**62)


def _expect_all_differ(answer: Answer, base_seeds: list[int], places: list[tuple[int, int]], draws: int) -> None:
    """There is an epoch for each of `base_seeds`. Each of `places` is a rank and a worker's id."""
    workers = 1 + max(worker_id for _, worker_id in places)
    owners = [(epoch, *place) for epoch in range(len(base_seeds)) for place in places]
    noise = np.stack([_noise(answer, base_seeds[epoch], one, rank, workers, draws) for epoch, rank, one in owners])
    labels = [f"worker {one} of rank {rank} in epoch {epoch}" for epoch, rank, one in owners]
    for later, earlier in np.argwhere(np.tril(noise[:, :1] == noise[:, 0], -1))[:1]:
        differs = tuple(mine != theirs for mine, theirs in zip(owners[earlier], owners[later], strict=True))
        fail(f"These two draw the same: {labels[earlier]}, and {labels[later]}.", _REPEATS.get(differs))
    for ahead, first in enumerate(noise[:, 0]):
        for place in np.flatnonzero(noise[:, 1:] == first)[:1]:
            behind, lag = divmod(place, draws - 1)
            fail(f"After {lag + 1} numbers, {labels[behind]} repeats those of {labels[ahead]}.", STREAMS_OVERLAP)


@seed_worker.case("the workers of a rank draw different numbers, and new ones in each epoch")
def workers_and_epochs(answer: Answer, draw: Draw) -> None:
    first, second = _base_seed(draw), _base_seed(draw)
    for rank in (1, 0):
        _expect_all_differ(answer, [first, second], [(rank, 0), (rank, 1)], 10_000)
    third = first + 2**16 * 5**5 * (10 * draw.integer(2**26, 2**28) + 1)  # The last 16 bits and 5 digits stay.
    evidence = f"Two epochs with the base seeds {first} and {third} draw the same. Use more of the seed's digits."
    expect(_noise(answer, first, 1, 0) != _noise(answer, third, 1, 0), evidence)


@seed_worker.case("no two workers of any ranks draw the same numbers")
def ranks(answer: Answer, draw: Draw) -> None:
    base_seeds = [_base_seed(draw)]
    _expect_all_differ(answer, base_seeds, list(product(range(4), range(2))), 10_000)
    _expect_all_differ(answer, base_seeds, [(0, 0), (1, 0)], 1)
    edges = [place for number in range(1, 32) for place in [(0, number), (number, 0)]]
    _expect_all_differ(answer, base_seeds, [(0, 0), *edges, (1, 1), (1, 11), (11, 1), (1, 31)], 1)


@seed_worker.case("a second run with the same seed draws the same numbers")
def repeatable(answer: Answer, draw: Draw) -> None:
    base_seed = _base_seed(draw)
    for worker_id, rank in [(1, 2), (0, 0)]:
        noise = _noise(answer, base_seed, worker_id, rank)
        with as_another_process(answer):
            again = _noise(answer, base_seed, worker_id, rank)
        evidence = f"Worker {worker_id} of rank {rank} draws other numbers, from the same seed."
        expect(noise == again, evidence, NOT_REPEATABLE)

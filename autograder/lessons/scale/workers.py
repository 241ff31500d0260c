"""seed_worker: every worker of every rank draws its own noise."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data._utils import worker

from autograder.checking import Answer, Draw, Mistake, expect, expect_type, new_exercise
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


def _noise(answer: Answer, base_seed: int, worker_id: int, rank: int, workers: int = 2) -> bytes:
    dataset = Dice()
    old, state = dataset.rng, dataset.rng.bit_generator.state
    with as_worker(dataset, base_seed, worker_id, workers):
        result = answer(worker_id, rank)
    is_untouched = dataset.rng is old and old.bit_generator.state == state
    expect(not is_untouched, "`dataset.rng` draws what it would have drawn without your function.", NOT_RESEEDED)
    noise = expect_type(dataset.rng, np.random.Generator, "`dataset.rng`").bytes(16)
    expect_nothing_returned([result])
    return noise


def _base_seed(draw: Draw) -> int:
    return draw.integer(2**60, 2**62)


@seed_worker.case("the workers of a rank draw different numbers, and new ones in each epoch")
def workers_and_epochs(answer: Answer, draw: Draw) -> None:
    first, second = _base_seed(draw), _base_seed(draw)
    for rank in (1, 0):
        noise = _noise(answer, first, 1, rank)
        evidence = f"On rank {rank}, the workers 0 and 1 draw the same."
        expect(noise != _noise(answer, first, 0, rank), evidence, SAME_IN_WORKERS)
        evidence = f"Worker 1 of rank {rank} draws the same in two epochs."
        expect(noise != _noise(answer, second, 1, rank), evidence, SAME_IN_EPOCHS)
    third = first + 160_000 * (2 * draw.integer(2**40, 2**42) + 1)  # The last 8 bits and the last 4 digits stay.
    evidence = f"Two epochs with the base seeds {first} and {third} draw the same. Use more of the seed's digits."
    expect(noise != _noise(answer, third, 1, 0), evidence)


def _expect_all_differ(answer: Answer, base_seed: int, workers: int, places: list[tuple[int, int]]) -> None:
    owners: dict[bytes, tuple[int, int]] = {}
    for rank, worker_id in places:
        other_rank, other_id = owners.setdefault(_noise(answer, base_seed, worker_id, rank, workers), (rank, worker_id))
        mistake = SAME_IN_WORKERS if other_rank == rank else SAME_IN_RANKS if other_id == worker_id else SEEDS_COLLIDE
        evidence = f"Worker {other_id} of rank {other_rank} and worker {worker_id} of rank {rank} draw the same."
        expect((other_rank, other_id) == (rank, worker_id), evidence, mistake)


@seed_worker.case("no two workers of any ranks draw the same numbers")
def ranks(answer: Answer, draw: Draw) -> None:
    base_seed = _base_seed(draw)
    _expect_all_differ(answer, base_seed, 2, [(rank, worker_id) for rank in range(4) for worker_id in range(2)])
    edges = [place for number in range(1, 32) for place in [(0, number), (number, 0)]]
    _expect_all_differ(answer, base_seed, 32, [(0, 0), *edges, (1, 1), (1, 11), (11, 1), (1, 31)])


@seed_worker.case("a second run with the same seed draws the same numbers")
def repeatable(answer: Answer, draw: Draw) -> None:
    base_seed = _base_seed(draw)
    noise = _noise(answer, base_seed, 1, 2)
    with as_another_process(answer):
        again = _noise(answer, base_seed, 1, 2)
    expect(noise == again, "Worker 1 of rank 2 draws other numbers, from the same seed.", NOT_REPEATABLE)

"""Lesson 11's simulated ranks and workers act like real ones, and its checks need no sockets and no GPU."""

import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from autograder.checking import Exercise, but
from autograder.checking.cpu_only import gpu_means_cpu
from autograder.checking.programs import LessonSource
from autograder.checking.running import judge
from autograder.checking.stopping import time_limit
from autograder.lessons import built_in
from autograder.lessons.scale import processes
from autograder.lessons.scale.dice import Dice
from autograder.lessons.scale.simulation import on_ranks
from autograder.lessons.scale.workers import as_worker
from autograder.paths import SOLUTIONS

LESSON = "11_scale"


def collectives(rank=None):
    rank, seen = dist.get_rank(), []
    mine = torch.tensor([1.0, -2.0]) * (rank + 1) + rank
    for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX"):
        seen.append(mine.clone())
        dist.all_reduce(seen[-1], getattr(dist.ReduceOp, name))
    dist.all_reduce(flags := torch.tensor([rank == 0, True, False]), dist.ReduceOp.MIN, async_op=True).wait()
    dist.broadcast(copied := mine.clone(), 1)
    dist.all_gather(gathered := [torch.zeros(2), torch.zeros(2)], mine)
    dist.all_gather_object(objects := [None, None], [rank] * (rank + 1))
    dist.all_to_all_single(swapped := torch.zeros(2), mine)
    dist.scatter(part := torch.zeros(()), None if rank else list(mine), 0)
    (dist.recv if rank else dist.send)(passed := mine.clone(), 1 - rank)
    dist.barrier()

    model = nn.Linear(2, 1, bias=False)
    nn.init.constant_(model.weight, rank + 1)
    ddp = DistributedDataParallel(model)
    for _ in range(2):
        with ddp.no_sync():
            ddp(mine).square().sum().backward()
        seen.append(model.weight.grad.clone())
        ddp(2 * mine).sum().backward()
        seen.append(model.weight.grad.clone())
    return [one.tolist() for one in [*seen, flags, copied, *gathered, swapped, part, passed]], objects


def test_the_simulation_gives_what_gloo_gives_and_the_processes_end():
    try:
        assert processes.on_two_ranks(collectives) == on_ranks(2, collectives)
        with pytest.raises(processes.RankFailed, match="Rank 1 failed in line .* ZeroDivisionError"):
            processes.on_two_ranks(lambda: 1 / (1 - dist.get_rank()) and dist.barrier())
        pair = processes._running[0]
        for process in pair.processes:  # All that they see of a kernel that is killed.
            process.stdin.close()
        assert [process.wait(30) for process in pair.processes] == [0, 0]
        assert not pair.folder.exists()
    finally:
        processes.end_processes()


def verdict_of(work, seconds=15):
    exercise, threads = Exercise("work", hints=[]), set(threading.enumerate())
    # Compiled here, because no line in the file of a case counts as the learner's.
    exercise.case("it runs")(eval("lambda answer, draw: on_ranks(3, answer)"))
    here = sys._getframe()
    verdict = judge(LESSON, exercise, {"work": work}, 0, guard=lambda case: time_limit(seconds, here))
    # Not their number: a thread of an earlier test may end meanwhile.
    assert (set(threading.enumerate()) - threads, dist.is_initialized()) == (set(), False)
    return verdict


@pytest.mark.parametrize("odd", [0, 2])
def test_a_hang_and_an_error_show_the_learners_line(odd):
    def waits(rank):
        if rank == odd:
            dist.all_reduce(torch.ones(1))

    finding = verdict_of(waits).finding
    assert (finding.mistake.slug, f"rank {odd} waits in `all_reduce`" in finding.evidence) == (
        "ranks-out-of-step",
        True,
    )
    assert finding.code[-1].endswith("dist.all_reduce(torch.ones(1))")

    def fails(rank):
        dist.all_reduce(torch.tensor(1 / (rank - odd)))

    finding = verdict_of(fails).finding
    assert "ZeroDivisionError" in finding.evidence
    assert finding.code[-1].endswith("1 / (rank - odd)))")


@pytest.mark.parametrize("odd", [0, 1])
def test_an_endless_rank_is_stopped(odd):
    def spins(rank):
        while rank == odd:
            torch.ones(3).sum()
        dist.barrier()

    verdict = verdict_of(spins, seconds=0.2)
    assert verdict.stopped
    assert "in spins" in verdict.finding.code[-1]
    assert "barrier" not in verdict.finding.code[-1]


@pytest.mark.filterwarnings("ignore")
def test_a_simulated_worker_draws_what_a_real_one_draws():
    base_seed = torch.empty((), dtype=torch.int64).random_(generator=torch.Generator().manual_seed(5)).item()
    real = list(DataLoader(Dice(), batch_size=None, num_workers=2, generator=torch.Generator().manual_seed(5)))
    for worker_id, rolls in enumerate(real):
        with as_worker(dataset := Dice(), base_seed, worker_id, 2):
            assert dataset[0] == rolls


@pytest.mark.parametrize("name", ["capped_mean", "FadeIn"])
def test_compiling_gives_the_same_verdict_where_a_gpu_means_the_cpu(name):
    source = LessonSource(SOLUTIONS / LESSON / f"{LESSON}.py")
    broken = but({"return ": "print(torch.ones(()).item())\nreturn "}).apply(source.answers[name])
    with gpu_means_cpu():
        right, wrong = (
            judge(LESSON, built_in(LESSON)[name], {name: source.define(name, code)}, 0)
            for code in (source.answers[name], broken)
        )
    assert (right.status, wrong.mistake.slug) == ("passed", "graph-break")

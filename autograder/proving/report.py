"""Proves lessons and prints the result."""

import gc
import multiprocessing
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from autograder.checking.devices import choose_device
from autograder.proving.proof import Proof, prove_lesson


def _some(count: int, thing: str) -> str:
    return f"{count} {thing}{'' if count == 1 else 's'}"


def _counts(proofs: Sequence[Proof]) -> str:
    right, wrong, caught, equivalent = (
        sum(getattr(proof, count) for proof in proofs) for count in ("right", "wrong", "caught", "equivalent")
    )
    return (
        f"{_some(len(proofs), 'exercise')}, {_some(right, 'other right answer')} accepted, "
        f"{_some(wrong, 'wrong answer')} refused with the right mistake named, "
        f"{_some(caught, 'mutant')} refused{f' and {equivalent} listed as equivalent' if equivalent else ''}"
    )


def _whole_lesson(folder: Path, seeds: int, only: str | None, secret: int) -> list[Proof]:
    gc.set_threshold(50_000)  # This process only proves, and collecting would take a tenth of its time.
    return list(prove_lesson(folder, seeds, only, secret))


def _proofs(folders: Sequence[Path], seeds: int, only: str | None, jobs: int, secret: int) -> Iterator[Iterable[Proof]]:
    if min(jobs, len(folders)) < 2:
        yield from (prove_lesson(folder, seeds, only, secret) for folder in folders)
        return
    # New processes: neither CUDA nor TensorFlow survives a fork.
    with ProcessPoolExecutor(min(jobs, len(folders)), multiprocessing.get_context("spawn")) as pool:
        # Later lessons take longer, and a long one must not be the last to start.
        started = [pool.submit(partial(_whole_lesson, folder, seeds, only, secret)) for folder in reversed(folders)]
        yield from (future.result() for future in reversed(started))


def prove(folders: Sequence[Path], seeds: int = 2, only: str | None = None, *, jobs: int = 1, secret: int = 1) -> bool:
    """Returns whether every exercise holds. The counts cover only those that hold. `jobs` lessons run at a time."""
    held: list[Proof] = []
    broken = cautions = 0
    for folder, proofs in zip(folders, _proofs(folders, seeds, only, jobs, secret), strict=True):
        first = len(held)
        for proof in proofs:
            for word, lines in (("FAILED", proof.problems), ("Caution", proof.cautions)):
                for line in lines:
                    print(f"{word} {folder.name}/{proof.exercise}: {line}", flush=True)
            broken += bool(proof.problems)
            cautions += len(proof.cautions)
            held += [] if proof.problems else [proof]
        print(f"{folder.name}: {_counts(held[first:])}", flush=True)
    device, no_gpu = choose_device()  # Only now, since an answer may have stopped the GPU.
    if no_gpu:
        print(no_gpu)
    if broken:
        print(f"Not proved. Exercises that do not hold: {broken} of {broken + len(held)}.")
    elif not held:
        print("Not proved: there is no exercise to prove. docs/authors.md shows how a source marks one.")
    else:
        but = f", with {_some(cautions, 'caution')}" if cautions else ""
        print(f"Proved on {seeds} seeds, on {device}{but}: {_counts(held)}.")
    return bool(held) and not broken

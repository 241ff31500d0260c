"""Proves lessons and prints the result."""

from collections.abc import Sequence
from pathlib import Path

from autograder.checking.devices import choose_device
from autograder.proving.proof import Proof, prove_lesson


def _counts(proofs: Sequence[Proof]) -> str:
    return (
        f"{len(proofs)} exercise{'' if len(proofs) == 1 else 's'}, "
        f"{sum(proof.right for proof in proofs)} other right answers accepted, "
        f"{sum(proof.wrong for proof in proofs)} wrong answers refused with the right mistake named"
    )


def prove(folders: Sequence[Path], seeds: int = 2, only: str | None = None) -> bool:
    """Returns whether every exercise holds. The counts cover only the exercises that hold."""
    held: list[Proof] = []
    broken = 0
    for folder in folders:
        first = len(held)
        for proof in prove_lesson(folder, seeds, only):
            for problem in proof.problems:
                print(f"FAILED {folder.name}/{proof.exercise}: {problem}", flush=True)
            broken += bool(proof.problems)
            held += [] if proof.problems else [proof]
        print(f"{folder.name}: {_counts(held[first:])}", flush=True)
    device, no_gpu = choose_device()  # Only now, since an answer may have stopped the GPU.
    if no_gpu:
        print(no_gpu)
    if broken:
        print(f"Not proved. Exercises that do not hold: {broken} of {broken + len(held)}.")
    else:
        print(f"Proved on {seeds} seeds, on {device}: {_counts(held)}.")
    return not broken

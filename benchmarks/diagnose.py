"""What watching costs: the time of 500 steps beside an unwatched run, and the memory over 5,000."""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext

import psutil
import torch
from torch import Tensor, nn

from autograder.diagnosis.running import Diagnosis

STEPS, LONG, RUNS = 500, 5000, 9


def cnn() -> tuple[nn.Module, Tensor]:
    layers = [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(800, 10)), torch.randn(
        16, 1, 28, 28
    )


def transformer() -> tuple[nn.Module, Tensor]:
    blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
    return nn.Sequential(nn.Embedding(100, 64), blocks, nn.Flatten(), nn.Linear(1024, 10)), torch.randint(100, (16, 16))


def train(make: Callable[[], tuple[nn.Module, Tensor]], steps: int, *, watched: bool) -> tuple[float, list[int]]:
    """The seconds, and the memory after each tenth."""
    torch.manual_seed(0)
    memory, began = [], time.perf_counter()
    with Diagnosis(lambda report: None) if watched else nullcontext():
        model, x = make()
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), torch.randint(10, (len(x),)))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            loss.item()
            memory += [psutil.Process().memory_info().rss] if step % (steps // 10) == 0 else []
    return time.perf_counter() - began, memory


def main() -> None:
    torch.set_num_threads(1)
    print(
        f"| Model | Unwatched (s) | Watched (s) | Ratio | MB gained from step {LONG // 10} to {LONG} |\n{'|---' * 5}|"
    )
    for make in (cnn, transformer):
        train(make, 10, watched=True)
        # Each pair runs back to back, so that a slow spell of the machine falls on both.
        runs = [[train(make, STEPS, watched=watched)[0] for watched in (False, True)] for _ in range(RUNS)]
        alone, watched = (statistics.median(times) for times in zip(*runs, strict=True))
        ratios = sorted(second / first for first, second in runs)
        ratio = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        first, *_, last = train(make, LONG, watched=True)[1]
        print(f"| {make.__name__} | {alone:.2f} | {watched:.2f} | {ratio} | {(last - first) / 1e6:.1f} |")


if __name__ == "__main__":
    main()

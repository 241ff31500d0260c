"""Two real processes for the demonstrations. They talk through gloo, on the loopback interface only."""

import atexit
import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import cloudpickle
import psutil

WORLD_SIZE = 2
_START_SECONDS = 120  # To import torch, on a slow disk.
_RUN_SECONDS = 80


class RankFailed(RuntimeError):
    """One of the processes raised an error, waited in vain, or ended."""


def _loopback() -> str:
    """Its name differs between systems. Without it, gloo listens on the address that other machines can reach."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == "127.0.0.1" for one in addresses):
            return name
    raise RankFailed("The processes cannot talk to each other here: there is no loopback interface.")


class _Pair:
    """Each process is a new interpreter and not a fork, which Windows lacks and CUDA does not survive."""

    def __init__(self) -> None:
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": _loopback(),
            "CUDA_VISIBLE_DEVICES": "-1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        self.folder = Path(tempfile.mkdtemp(prefix="gradschool-ranks-"))
        self.replies: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self.processes: list[subprocess.Popen[bytes]] = []
        for rank in range(WORLD_SIZE):
            # -P: a learner's file named like a module, in the notebook's folder, must not be imported in its place.
            command = [sys.executable, "-P", "-m", f"{__package__}.rank_process", str(rank), str(self.folder)]
            with (self.folder / f"{rank}.log").open("wb") as log:
                pipe = subprocess.PIPE
                # In a session of its own it outlives a kernel that is killed, long enough to remove the folder.
                process = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=log, env=environment, start_new_session=True
                )
            self.processes.append(process)
            threading.Thread(target=self._listen, args=(rank, process.stdout), daemon=True).start()

    def _listen(self, rank: int, pipe: IO[bytes]) -> None:
        with pipe, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self.replies.put((rank, pickle.load(pipe)))
        self.replies.put((rank, None))

    def send(self, job: object) -> None:
        for process in self.processes:
            assert process.stdin
            pickle.dump(job, process.stdin)
            process.stdin.flush()

    def receive(self, seconds: float) -> dict[int, Any]:
        """One reply from each rank, in the order in which they came."""
        replies: dict[int, Any] = {}
        end = time.monotonic() + seconds
        while len(replies) < WORLD_SIZE:
            if time.monotonic() > end:
                raise RankFailed(f"The processes were still running after {seconds:g} seconds, so they were ended.")
            with suppress(queue.Empty):
                rank, reply = self.replies.get(timeout=0.2)  # On Windows, Stop does not end a long wait.
                if reply is None:
                    log = (self.folder / f"{rank}.log").read_text(errors="replace")
                    raise RankFailed(f"The process of rank {rank} has ended. {log[-1000:]}".strip())
                replies[rank] = reply
        return replies

    def end(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
            with suppress(OSError):
                assert process.stdin
                process.stdin.close()
        shutil.rmtree(self.folder, ignore_errors=True)


_running: list[_Pair] = []


@atexit.register
def end_processes() -> None:
    """The next `on_two_ranks` starts new ones."""
    while _running:
        _running.pop().end()


def on_two_ranks(function: Callable[..., Any], *args: object, timeout: float = 30) -> list[Any]:
    """Calls `function(*args)` in two processes that form a process group. Returns the result of each rank.

    What they print is shown afterwards, rank by rank. A collective gives up after `timeout` seconds.
    """
    job = cloudpickle.dumps((function, args))  # Unlike pickle, it can send a function that a notebook defined.
    try:
        if not _running or any(process.poll() is not None for process in _running[0].processes):
            end_processes()
            _running.append(_Pair())
            _running[0].receive(_START_SECONDS)
        _running[0].send((job, timeout))
        replies = _running[0].receive(_RUN_SECONDS)
    except BaseException:
        end_processes()  # They may be in the middle of anything.
        raise
    for rank, (printed, _, _) in sorted(replies.items()):
        print("".join(f"rank {rank}: {line}\n" for line in printed.splitlines()), end="")
    # The first error is the cause. It makes the other rank fail too.
    if errors := sorted((error, rank) for rank, (_, error, _) in replies.items() if error):
        (_, text), rank = errors[0]
        raise RankFailed(f"Rank {rank} {text}")
    return [pickle.loads(replies[rank][2]) for rank in range(WORLD_SIZE)]


class Portable:
    """A notebook's function that a DataLoader can send to its workers, also where they are not forks."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: object) -> Any:
        return self.function(*args)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[bytes]]:
        return pickle.loads, (cloudpickle.dumps(self.function),)

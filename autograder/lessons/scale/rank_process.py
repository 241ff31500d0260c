"""What each process of `processes.py` runs: one job after another, until the kernel ends."""

import importlib
import io
import itertools
import os
import pickle
import queue
import re
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import redirect_stdout, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO

import cloudpickle
import torch.distributed as dist

from autograder.checking.cpu_only import gpu_means_cpu
from autograder.lessons.scale.processes import WORLD_SIZE
from autograder.paths import NOT_THE_LEARNER


def _take_jobs(pipe: IO[bytes], jobs: queue.SimpleQueue, folder: Path) -> None:
    """The pipe closes when the kernel ends, however it ends. This thread sees that even while a job hangs."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            jobs.put(pickle.load(pipe))
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _described(error: BaseException, timeout: float) -> str:
    if isinstance(error, RuntimeError) and re.search(r"Timed out waiting \d+ms", str(error)):
        return f"waited {timeout:g} seconds in a collective that the other rank did not join."
    own = [one for one in traceback.extract_tb(error.__traceback__) if not one.filename.startswith(NOT_THE_LEARNER)]
    place = f" in line {own[-1].lineno} of {own[-1].name}" if own else ""
    return f"failed{place}. {type(error).__name__}: {error}"


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def serve(rank: int, folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Jupyter's Stop button is for the kernel.
    # Private copies of the pipes, because gloo itself may write to stdout.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    jobs: queue.SimpleQueue[tuple[bytes, float]] = queue.SimpleQueue()
    threading.Thread(target=_take_jobs, args=(requests, jobs, folder), daemon=True).start()

    def reply(message: object) -> None:
        with suppress(BrokenPipeError):  # The kernel has ended. The thread above cleans up.
            pickle.dump(message, replies)
            replies.flush()

    importlib.import_module("torch._dynamo")  # DDP needs it. In a job, its seconds would count against the timeout.
    reply("ready")
    for number in itertools.count():
        job, timeout = jobs.get()
        # A new group for each job, because one that has timed out is of no more use.
        _leave_group()
        store = dist.FileStore(str(folder / f"store-{number}"), WORLD_SIZE)
        printed, failure, result = io.StringIO(), None, b""
        try:
            limit = timedelta(seconds=timeout)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD_SIZE, timeout=limit)
            with redirect_stdout(printed), gpu_means_cpu():
                function, args = pickle.loads(job)
                returned = function(*args)
            result = cloudpickle.dumps(returned)
        except (Exception, SystemExit) as error:
            failure = time.time(), _described(error, timeout)
        reply((printed.getvalue(), failure, result))
        if failure:
            _leave_group()  # Now the other rank need not wait for this one.


if __name__ == "__main__":
    serve(int(sys.argv[1]), Path(sys.argv[2]))

"""Other ways to do what training code needs, for a kernel on which isolation has to refuse the usual way."""

import os
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import connection, resource_sharer

import torch.multiprocessing

from autograder.grading.job import Signal


def signal_through(ask: Callable[[Signal], None]) -> None:
    """A pool or a DataLoader ends its processes with a signal. The grader passes it on, if the process is ours."""
    me, kill = os.getpid(), os.kill

    def kill_or_ask(pid: int, number: int) -> None:
        try:
            kill(pid, number)
        except PermissionError:
            if pid <= 0 or pid == me or os.getpgid(pid) != me:
                raise
            ask(Signal(pid, int(number)))

    os.kill = kill_or_ask


class _ThroughProc:
    """Hands an open file to another process, as a DataLoader does with each batch, but without a socket.

    The receiver opens it again through /proc, and then says through a pipe that the sender may close it.
    """

    _pipes: dict[int, tuple[int, int]] = {}

    def __init__(self, descriptor: int) -> None:
        self._pid = os.getpid()
        if self._pid not in self._pipes:
            self._pipes[self._pid] = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        taken, self._pipe = self._pipes[self._pid]
        with suppress(BlockingIOError):
            for done in os.read(taken, 2**16).split():
                os.close(int(done))
        self._descriptor = os.dup(descriptor)

    def detach(self) -> int:
        descriptor = os.open(f"/proc/{self._pid}/fd/{self._descriptor}", os.O_RDWR)
        with suppress(OSError), open(f"/proc/{self._pid}/fd/{self._pipe}", "wb") as pipe:
            pipe.write(b"%d " % self._descriptor)
        return descriptor


def do_without_socket_files() -> None:
    resource_sharer.DupFd = _ThroughProc  # type: ignore[misc, assignment]
    torch.multiprocessing.set_sharing_strategy = lambda new_strategy: None  # The other one needs a socket file too.
    connection.default_family = "AF_INET"  # type: ignore[attr-defined]

"""Starts workers: forked from a warm parent where that is safe, and otherwise as new Python processes."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from autograder.grading.job import Settings, encode
from autograder.grading.sandbox.isolation import clean_environment

# Ends a statement, and leaves the worker as it is. Not SIGINT: training loops catch KeyboardInterrupt.
INTERRUPT: int = getattr(signal, "SIGUSR2", 0)


@dataclass(frozen=True)
class Worker:
    """`end` kills the worker and all that it started, and returns its exit code."""

    pid: int
    requests: IO[bytes]
    replies: IO[bytes]
    end: Callable[[], int]


class Launcher:
    """Starts cold workers. `folder` holds their scratch folders."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="gradschool-")).resolve()

    def prepare(self, settings: Settings) -> None:
        """Says what the workers will be asked to do."""

    def start(self) -> Worker:
        process = self._python("worker", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert process.stdin and process.stdout

        def end() -> int:
            with suppress(OSError, psutil.Error):
                if sys.platform == "win32":
                    for child in psutil.Process(process.pid).children(recursive=True):
                        child.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            return process.wait()

        return Worker(process.pid, process.stdin, process.stdout, end)

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _python(self, module: str, *arguments: object, **streams: Any) -> subprocess.Popen[bytes]:
        # Its own session: Ctrl-C reaches only the grader, which then ends the workers in good order.
        command = [sys.executable, "-P", "-m", f"{__package__}.{module}", *map(str, arguments)]
        options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | streams
        return subprocess.Popen(command, env=clean_environment(), cwd=self.folder, start_new_session=True, **options)


class WarmLauncher(Launcher):
    """The parent warms up in the background. The first `start` waits for it."""

    def __init__(self, lesson: str) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._parent = self._python("parent", theirs.fileno(), lesson, self.folder, pass_fds=[theirs.fileno()])

    def prepare(self, settings: Settings) -> None:
        self._ask(encode(settings), [])

    def start(self) -> Worker:
        (read_request, write_request), (read_reply, write_reply) = os.pipe(), os.pipe()
        requests, replies = os.fdopen(write_request, "wb"), os.fdopen(read_reply, "rb")
        try:
            pid = self._ask(b"fork", [read_request, write_reply])
        finally:
            os.close(read_request)
            os.close(write_reply)
        return Worker(pid, requests, replies, lambda: self._ask(b"%d" % pid, []))

    def close(self) -> None:
        with suppress(OSError):  # It may be closed twice.
            self._control.shutdown(socket.SHUT_RDWR)
        self._parent.wait()
        self._control.close()
        super().close()

    def _ask(self, message: bytes, pipes: list[int]) -> int:
        with self._lock:
            socket.send_fds(self._control, [message], pipes)
            if not (answer := self._control.recv(32)):
                raise ConnectionError("the process that starts the workers has ended")
            return int(answer)


def make_launcher(lesson: str, *, fork: bool = True) -> Launcher:
    # macOS's system libraries are not safe to use after a fork, and Windows has none.
    return WarmLauncher(lesson) if fork and sys.platform == "linux" else Launcher()

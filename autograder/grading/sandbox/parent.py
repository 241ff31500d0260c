"""The warm parent. It imports a lesson's libraries once, and forks a worker for each submission.

It never sees a submission: a worker reads its own from a pipe. So no worker inherits a classmate's work.
When the grader's end of the socket closes, for whatever reason, it ends its workers and removes their folders.
"""

import os
import select
import shutil
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from autograder.grading.sandbox.linux import die_with_parent

if TYPE_CHECKING:
    from autograder.grading.sandbox.shell import Shell


def _warm_up(control: socket.socket, lesson: str, folder: Path) -> "Shell":
    done = threading.Event()

    def watch() -> None:
        closing = select.poll()
        closing.register(control, select.POLLHUP)
        while not done.wait(0.05):
            if closing.poll(0):
                shutil.rmtree(folder, ignore_errors=True)
                os._exit(0)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    from autograder.grading.sandbox.worker import warm_up

    shell = warm_up(lesson, folder)
    done.set()
    watcher.join()
    return shell


def _become_worker(shell: "Shell", requests: int, replies: int) -> NoReturn:
    from autograder.grading.job import Request, decode
    from autograder.grading.sandbox.worker import serve

    try:
        os.setsid()
        die_with_parent()
        with os.fdopen(requests, "rb") as lines:
            serve(shell, decode(lines.readline(), Request), os.fdopen(replies, "wb"), lines.readline)
    finally:
        os._exit(1)


def _end(worker: int) -> int:
    """The worker is collected only now, so its id cannot have gone to another process."""
    for kill in (os.kill, os.killpg):
        with suppress(ProcessLookupError):
            kill(worker, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])


def main(descriptor: int, lesson: str, folder: Path) -> None:
    """Answers "fork" (with two pipes) with a process id, and a process id with that worker's exit code."""
    control = socket.socket(fileno=descriptor)
    workers: set[int] = set()
    try:
        shell = _warm_up(control, lesson, folder)
        while True:
            message, pipes, _, _ = socket.recv_fds(control, 32, 2)
            if not message:
                break
            if message == b"fork":
                if (answer := os.fork()) == 0:
                    control.close()
                    _become_worker(shell, *pipes)
                workers.add(answer)
                for pipe in pipes:
                    os.close(pipe)
            else:
                workers.remove(int(message))
                answer = _end(int(message))
            control.send(b"%d" % answer)
    finally:
        for worker in workers:
            _end(worker)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)  # Python's own shutdown would spend a second on unloading torch.


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))

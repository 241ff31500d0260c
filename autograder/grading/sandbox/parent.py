"""The warm parent. It imports a lesson's libraries once, and forks a worker for each submission.

It never sees a submission: a worker reads its own from a pipe. So no worker inherits a classmate's work.
When the grader's end of the socket closes, for whatever reason, it ends its workers and removes their folders.
"""

import gc
import os
import select
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from autograder.grading.job import Request, Settings, decode
from autograder.grading.sandbox.linux import die_with_parent, fill_heap_gaps

if TYPE_CHECKING:
    from autograder.grading.sandbox.shell import Shell


@contextmanager
def _ending_with(control: socket.socket, folder: Path) -> Iterator[None]:
    """Imports take seconds, and the grader may have nothing to grade."""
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
    yield
    done.set()
    watcher.join()


def _become_worker(shell: "Shell", requests: int, replies: int) -> NoReturn:
    from autograder.grading.sandbox.worker import serve

    try:
        os.setsid()
        die_with_parent()
        for pipe in (requests, replies):
            os.set_inheritable(pipe, False)
        with os.fdopen(requests, "rb") as lines:
            serve(shell, decode(lines.readline(), Request), os.fdopen(replies, "wb"), lambda: lines.readline)
    finally:
        os._exit(1)


def _end(worker: int) -> int:
    """The worker is collected only now, so its id cannot have gone to another process."""
    for kill in (os.kill, os.killpg):
        with suppress(ProcessLookupError):
            kill(worker, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])


def main(descriptor: int, lesson: str, folder: Path) -> None:
    """Answers "fork" (with two pipes) with a process id, a process id with its exit code, and Settings with 0."""
    control = socket.socket(fileno=descriptor)
    workers: set[int] = set()
    gc.disable()  # Until `warm_up` is done. The worker's module imports torch.
    try:
        with _ending_with(control, folder):
            from autograder.grading.sandbox import worker  # noqa: F401 (each fork needs it)
            from autograder.grading.sandbox.warming import prepare, warm_up

            shell = warm_up(lesson, folder)
        while True:
            message, pipes, _, _ = socket.recv_fds(control, 2**17, 2)
            if not message:
                break
            if message == b"fork":
                if (answer := os.fork()) == 0:
                    control.close()
                    _become_worker(shell, *pipes)
                workers.add(answer)
                for pipe in pipes:
                    os.close(pipe)
            elif message.startswith(b"{"):
                answer = 0
                with _ending_with(control, folder):
                    prepare(decode(message, Settings), folder)
                fill_heap_gaps()
            else:
                workers.remove(int(message))
                answer = _end(int(message))
            control.send(b"%d" % answer)
    finally:
        for pid in workers:
            _end(pid)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)  # Python's own shutdown would spend a second on unloading torch.


if __name__ == "__main__":
    # Python keeps frames in blocks of 16 KB, and asks the system for a new one each time that a call crosses the end:
    # 10,000 times for one TensorFlow notebook. A frame this large gets a block with room for all the calls below it.
    main.__code__ = main.__code__.replace(co_stacksize=2**16)
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))

"""Adapts what a notebook does for a person, or for a whole machine, to a worker that has neither."""

import bdb
import os
import pdb
import signal
import sys

_CORES = 4  # A pool starts a process for each, and the limit on processes must not depend on the machine.


def adapt() -> None:
    sys.breakpointhook = pdb.set_trace = bdb.Bdb.set_trace = lambda *args, **kwargs: None  # type: ignore[method-assign, assignment]
    cores = min(os.cpu_count() or 1, _CORES)
    os.cpu_count = lambda: cores
    me, kill = os.getpid(), os.kill

    def kill_others(pid: int, number: int) -> None:
        # On Colab this restarts the runtime. To the grader it would look like trouble with the machine.
        if pid == me and number in (9, signal.SIGTERM) and not callable(signal.getsignal(number)):
            raise SystemExit("the code ends its own process")
        kill(pid, number)

    os.kill = kill_others

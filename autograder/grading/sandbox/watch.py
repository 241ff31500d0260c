"""Measures a worker against the limits, from outside, where its code cannot interfere."""

import os
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from autograder.grading.job import Limits

_MAX_FILES = 10_000
_LONGEST_GAP = 0.5  # Seconds. After a longer gap between two looks, the grader itself was held up.
# Elsewhere a process that sleeps is reported as running.
_WANTS_TO_RUN = {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP} if sys.platform == "linux" else set()
_HELD = {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, *_WANTS_TO_RUN}


def patience(seconds: float) -> float:
    """How long code may wait without computing, where it may compute for `seconds`."""
    return min(10 * seconds, 3 * seconds + 30)


@dataclass(frozen=True)
class Clock:
    """Seconds in which a worker computed, `waited` of its own accord, or was `held` up by the machine."""

    computed: float = 0.0
    waited: float = 0.0
    held: float = 0.0

    def __add__(self, other: "Clock") -> "Clock":
        return Clock(self.computed + other.computed, self.waited + other.waited, self.held + other.held)

    def passed(self, seconds: float) -> str:
        if self.computed > seconds:
            return f"it ran for more than {seconds:g} seconds"
        return f"it waited for more than {patience(seconds):g} seconds" if self.waited > patience(seconds) else ""


class Watch:
    """What the libraries take, and the files that were there at the start, do not count.

    `files` changes when one is written. `least_free` is the least room that the disk was seen to have.
    """

    def __init__(self, pid: int, scratch: Path, limits: Limits) -> None:
        self._pid, self._scratch, self._limits = pid, scratch, limits
        self._processes: dict[int, psutil.Process] = {}
        self._computed, self._looked, self._own_memory, self._all_memory = 0.0, time.monotonic(), 0, 0
        self._searched = 0, 0.0
        self.least_free = shutil.disk_usage(scratch).free
        self.tick()
        self._base_memory, self._base_files = self._own_memory, _files(scratch, sys.maxsize)
        self.files = self._base_files

    def family(self) -> list[psutil.Process]:
        # To search all of the machine's processes before each statement would take longer than most statements.
        # The time counts too, because a new process has its id a moment before it can be found.
        now = _newest_pid(), time.monotonic() // _LONGEST_GAP
        if not now[0] or now != self._searched or len(self._processes) != 1:
            self._searched = now
            for pid in (members := _family(self._pid)):
                with suppress(psutil.Error):
                    self._processes[pid] = self._processes.get(pid) or psutil.Process(pid)
            self._processes = {pid: self._processes[pid] for pid in members if pid in self._processes}
        return list(self._processes.values())

    def tick(self) -> Clock:
        """The time since the last call."""
        computed, is_held, self._all_memory = 0.0, False, 0
        for process in self.family():
            with suppress(psutil.Error), process.oneshot():
                computed += sum(process.cpu_times()[:4])
                is_held |= process.status() in _HELD
                self._all_memory += (memory := process.memory_info().rss)
                self._own_memory = memory if process.pid == self._pid else self._own_memory
        gained, self._computed = max(computed - self._computed, 0.0), computed
        gap, self._looked = min(time.monotonic() - self._looked, _LONGEST_GAP), time.monotonic()
        idle = max(gap - gained, 0.0)
        return Clock(gained, 0.0 if is_held else idle, idle if is_held and not gained else 0.0)

    def broken_limit(self) -> str:
        """Of those on processes, memory and disk, as of the last `tick`. Gives "" if none is."""
        limits, (base_count, base_size, _) = self._limits, self._base_files
        if len(self._processes) > limits.processes:
            return f"it started more than {limits.processes} processes"
        room = self._base_memory + (limits.memory_megabytes << 20)
        if self._all_memory > room and self._own_memory + self._added_by_children() > room:
            return f"it used more than {limits.memory_megabytes} MB of memory"
        count, size, _ = self.files = _files(self._scratch, base_count + _MAX_FILES)
        self.least_free = min(self.least_free, shutil.disk_usage(self._scratch).free)
        if count - base_count > _MAX_FILES or size - base_size > limits.disk_megabytes << 20:
            return f"it wrote more than {limits.disk_megabytes} MB or {_MAX_FILES} files"
        return ""

    def _added_by_children(self) -> int:
        """A forked child shares most of its pages with the worker. This is too slow for every look."""
        total = 0
        for process in (process for pid, process in self._processes.items() if pid != self._pid):
            with suppress(psutil.NoSuchProcess):
                try:
                    total += process.memory_full_info().uss
                except psutil.AccessDenied:
                    total += process.memory_info().rss
        return total


def _newest_pid() -> int:
    """The id that Linux last gave to a process or a thread. 0 where the system does not tell."""
    with suppress(OSError, ValueError), open("/proc/sys/kernel/ns_last_pid", "rb", buffering=0) as file:
        return int(file.read(16))
    return 0


def _family(pid: int) -> list[int]:
    if not hasattr(os, "getpgid"):
        with suppress(psutil.Error):
            return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
        return []
    # By process group, which also finds a process whose parent has ended.
    members = []
    for other in psutil.pids():
        with suppress(OSError):
            members += [other] if os.getpgid(other) == pid else []
    return members


def _files(scratch: Path, enough: int) -> tuple[int, int, int]:
    """Their number, their size, and the time of the last change."""
    count, size, changed, folders = 0, 0, 0, [str(scratch)]
    while folders and count <= enough:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                about = entry.stat(follow_symlinks=False)
                count, size, changed = count + 1, size + about.st_size, max(changed, about.st_mtime_ns)
                folders += [entry.path] if entry.is_dir(follow_symlinks=False) else []
    return count, size, changed

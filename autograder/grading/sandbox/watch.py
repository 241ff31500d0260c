"""Measures a worker against the limits, from outside, where its code cannot interfere."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from autograder.grading.job import Limits

_MAX_FILES = 10_000


def broken_limit(pid: int, scratch: Path, limits: Limits, base_memory: int) -> str:
    """Says which limit the worker has passed, or returns "". `base_memory` is what the libraries take."""
    family = _family(pid)
    if len(family) > limits.processes:
        return f"it started more than {limits.processes} processes"
    if memory(family) - base_memory > limits.memory_megabytes << 20:
        return f"it used more than {limits.memory_megabytes} MB of memory"
    sizes = _file_sizes(scratch)
    if len(sizes) > _MAX_FILES or sum(sizes) > limits.disk_megabytes << 20:
        return f"it wrote more than {limits.disk_megabytes} MB or {_MAX_FILES} files"
    return ""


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


def memory(family: list[int]) -> int:
    total = 0
    for pid in family:
        with suppress(psutil.Error):
            total += psutil.Process(pid).memory_info().rss
    return total


def _file_sizes(scratch: Path) -> list[int]:
    sizes = []
    for folder, folders, files in os.walk(scratch):
        for name in folders + files:
            with suppress(OSError):
                sizes.append(os.lstat(os.path.join(folder, name)).st_size)
        if len(sizes) > _MAX_FILES:
            break
    return sizes

"""Restricts the files that this process can reach, with Linux's Landlock. See landlock(7)."""

import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

from autograder.grading.sandbox.linux import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same numbers on every architecture.
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_MAKE_DEVICES = 1 << 6 | 1 << 11
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE


def version() -> int:
    """Raises OSError if the kernel has no Landlock."""
    return call("syscall", _CREATE_RULESET, None, 0, 1)


def restrict(readable: Iterable[Path], writable: Iterable[Path]) -> None:
    """Everything else is denied, to this thread and to all that it starts. It cannot be undone."""
    known = (1 << {1: 13, 2: 14}.get(version(), 15)) - 1
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("Q", known), 8, 0)
    try:
        for paths, rights in ((readable, _EXECUTE | _READ_FILE | _READ_DIR), (writable, known & ~_MAKE_DEVICES)):
            for path in paths:
                _allow(ruleset, path, rights)
        call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH | os.O_CLOEXEC)
    except OSError:
        return  # This machine has no such path.
    try:
        rule = struct.pack("=Qi", rights if path.is_dir() else rights & _FILE_RIGHTS, descriptor)
        call("syscall", _ADD_RULE, ruleset, 1, ctypes.c_char_p(rule), 0)
    finally:
        os.close(descriptor)

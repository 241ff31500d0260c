"""Restricts the files that this process can reach, with Linux's Landlock. See landlock(7)."""

import ctypes
import os
import struct
from pathlib import Path

from autograder.grading.sandbox.linux import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same numbers on every architecture.
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_REACH_SOCKET_FILE, _OWN_SOCKETS_AND_SIGNALS = 1 << 16, 3
SCOPES_SIGNALS, GUARDS_SOCKET_FILES = 6, 9  # The versions that first do.
_MAKE_DEVICES = 1 << 6 | 1 << 11
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE


def version() -> int:
    """Raises OSError if the kernel has no Landlock."""
    return call("syscall", _CREATE_RULESET, None, 0, 1)


def restrict(readable: list[Path], writable: list[Path], listable: list[Path], blind: list[Path]) -> None:
    """Everything else is denied, to this thread and to all that it starts. It cannot be undone.

    In a `blind` folder, files can be made and opened by name, but not listed.
    """
    known = (1 << {1: 13, 2: 14}.get(version(), 15)) - 1
    known |= _REACH_SOCKET_FILE if version() >= GUARDS_SOCKET_FILES else 0
    scopes = _OWN_SOCKETS_AND_SIGNALS if version() >= SCOPES_SIGNALS else 0
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("3Q", known, 0, scopes), 24, 0)
    reading, writing = _EXECUTE | _READ_FILE | _READ_DIR, known & ~_MAKE_DEVICES
    by_name = writing & ~(_READ_DIR | _REACH_SOCKET_FILE)
    try:
        for paths, rights in ((readable, reading), (writable, writing), (listable, _READ_DIR), (blind, by_name)):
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
        if rights := rights if path.is_dir() else rights & _FILE_RIGHTS:
            call("syscall", _ADD_RULE, ruleset, 1, ctypes.c_char_p(struct.pack("=Qi", rights, descriptor)), 0)
    finally:
        os.close(descriptor)

"""Calls into the C library for what Python's `os` does not offer."""

import ctypes
import os
import signal
import struct

_SET_PARENT_DEATH_SIGNAL, _SET_DUMPABLE, _SET_NO_NEW_PRIVILEGES = 1, 4, 38
_LIBC = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> int:
    """Raises OSError on failure."""
    wide = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result = getattr(_LIBC, name)(*wide)
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def die_with_parent() -> None:
    call("prctl", _SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL), 0, 0, 0)


def fill_heap_gaps() -> None:
    """Before a fork. A child that put its data in the gaps would have to copy a page for each."""
    malloc, sbrk = _LIBC["malloc"], _LIBC["sbrk"]
    malloc.restype = sbrk.restype = ctypes.c_size_t
    end = sbrk(ctypes.c_long(0))
    for size in (4096, 256, 24):
        while 0 < malloc(ctypes.c_size_t(size)) < end:
            pass


def become(user: int) -> None:
    os.setgroups([])
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)
    call("prctl", _SET_DUMPABLE, 1, 0, 0, 0)  # Or its own children could not open its files in /proc.


def drop_privileges() -> None:
    """For good, and also when the grader runs as root."""
    call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("capset", ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24))

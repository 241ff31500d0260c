"""Refuses the system calls that Landlock does not cover, with a seccomp filter. See seccomp(2)."""

import ctypes
import errno
import os
import platform
import signal
import socket
import struct
from collections.abc import Iterable

from autograder.grading.sandbox.linux import call

# Each table gives a call's number on x86-64 and on 64-bit Arm. None: that machine has no such call.
Table = dict[str, tuple[int, int | None]]
_REFUSED: Table = {
    # It can open sockets, unseen by this filter.
    "io_uring_setup": (425, 425),
    # Leaving the process group, which is how all of a submission's processes are ended.
    "setsid": (112, 157),
    "setpgid": (109, 154),
    # Signals that the filter cannot check.
    "tkill": (200, 130),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_send_signal": (424, 424),
}
# These change a file's permissions, owner, times or attributes. They report success, so that copying works.
_IGNORED: Table = {
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "setxattrat": (463, 463),
    "removexattrat": (466, 466),
}
# What these may do depends on their arguments.
_CHECKED: Table = {
    "socket": (41, 198),
    "socketpair": (53, 199),
    "kill": (62, 129),
    "tgkill": (234, 131),
    "prlimit64": (302, 261),
    "fcntl": (72, 25),
    "ioctl": (16, 29),
    "truncate": (76, 45),
}
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ERRNO, _X32_CALLS, _WORD = 0x00050000, 0x40000000, 0xFFFFFFFF

Program = list[tuple[int, int, int, int]]  # Operation, instructions to skip if true, to skip if false, value.
_ALLOW, _REFUSE, _IGNORE = ([(_RETURN, 0, 0, value)] for value in (0x7FFF0000, _ERRNO | errno.EPERM, _ERRNO))


def _if(argument: int, values: Iterable[int], then: Program, otherwise: Program, mask: int = _WORD) -> Program:
    values = list(values)
    tests = [(_IF_EQUAL, len(values) - n - 1 + len(otherwise), 0, value & _WORD) for n, value in enumerate(values)]
    return [(_LOAD, 0, 0, _FIRST_ARGUMENT + 8 * argument), (_AND, 0, 0, mask), *tests, *otherwise, *then]


def _checks(families: list[int], signals: bool, truncation: bool) -> dict[str, Program]:
    me, others = os.getpid(), _ALLOW if signals else _REFUSE
    # To the grader, these would look like trouble with the machine.
    fatal = (signal.SIGKILL, signal.SIGSTOP)
    return {
        "socket": _if(0, families, _ALLOW, _REFUSE),
        # A pair for datagrams can send to any socket file.
        "socketpair": _if(1, (socket.SOCK_STREAM, socket.SOCK_SEQPACKET), _ALLOW, _REFUSE, mask=0xF),
        "kill": _if(0, (me, -me), _if(1, fatal, _REFUSE, _ALLOW), _if(0, [0], _ALLOW, others)),
        "tgkill": _if(0, [me], _if(2, fatal, _REFUSE, _ALLOW), others),
        "prlimit64": _if(0, (me, 0), _ALLOW, _REFUSE),
        # F_SETOWN, F_SETOWN_EX, FIOSETOWN and SIOCSPGRP make a file send signals to another process.
        "fcntl": _if(1, (8, 15), _REFUSE, _ALLOW),
        "ioctl": _if(1, (0x8901, 0x8902), _REFUSE, _ALLOW),
        "truncate": _ALLOW if truncation else _REFUSE,
    }


def _program(column: int, architecture: int, checks: dict[str, Program]) -> Program:
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), *_REFUSE]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), *_REFUSE]
    actions = dict.fromkeys(_REFUSED, _REFUSE) | dict.fromkeys(_IGNORED, _IGNORE) | checks
    for name, numbers in (_REFUSED | _IGNORED | _CHECKED).items():
        if (number := numbers[column]) is not None:
            program += [(_IF_EQUAL, 0, len(actions[name]), number), *actions[name]]
    return program + _ALLOW


def restrict(families: list[int], *, signals: bool, truncation: bool) -> None:
    """Applies to this thread and to all that it starts. It cannot be undone.

    The arguments say what something else guards, so that it need not be refused here: `families` of sockets.
    """
    if platform.machine() not in _MACHINES or struct.calcsize("P") != 8:
        raise OSError(f"there is no system call filter for {platform.machine()}")
    program = _program(*_MACHINES[platform.machine()], _checks(families, signals, truncation))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    set_seccomp, filter_mode = 22, 2
    call("prctl", set_seccomp, filter_mode, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)

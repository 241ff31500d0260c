"""Refuses the system calls that Landlock does not cover, with a seccomp filter. See seccomp(2)."""

import ctypes
import errno
import os
import platform
import struct

from autograder.grading.sandbox.linux import call

# Each table gives a call's number on x86-64 and on 64-bit Arm. None: that machine has no such call.
Table = dict[str, tuple[int, int | None]]
_REFUSED: Table = {
    # The network, local sockets included.
    "socket": (41, 198),
    "io_uring_setup": (425, 425),
    # Leaving the process group, which is how all of a submission's processes are ended.
    "setsid": (112, 157),
    "setpgid": (109, 154),
    # Signals that the filter cannot check, and truncation, which the first versions of Landlock let through.
    "tkill": (200, 130),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_send_signal": (424, 424),
    "truncate": (76, 45),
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
# The first argument of these is a process. It must be this one.
_OWN_PROCESS_ONLY: Table = {"kill": (62, 129), "tgkill": (234, 131), "prlimit64": (302, 261)}
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_REFUSE = _ERRNO | errno.EPERM
_X32_CALLS = 0x40000000

Instruction = tuple[int, int, int, int]  # Operation, instructions to skip if true, to skip if false, value.


def _program(column: int, architecture: int) -> list[Instruction]:
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 1, 0, architecture),
        (_RETURN, 0, 0, _REFUSE),
        (_LOAD, 0, 0, _NUMBER),
        (_IF_AT_LEAST, 0, 1, _X32_CALLS),
        (_RETURN, 0, 0, _REFUSE),
    ]
    own_process = [
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_IF_EQUAL, 2, 0, os.getpid()),
        (_IF_EQUAL, 1, 0, 0),
        (_RETURN, 0, 0, _REFUSE),
        (_RETURN, 0, 0, _ALLOW),
    ]
    refuse, ignore = [(_RETURN, 0, 0, _REFUSE)], [(_RETURN, 0, 0, _ERRNO)]
    for table, action in ((_REFUSED, refuse), (_IGNORED, ignore), (_OWN_PROCESS_ONLY, own_process)):
        for numbers in table.values():
            if (number := numbers[column]) is not None:
                program += [(_IF_EQUAL, 0, len(action), number), *action]
    return [*program, (_RETURN, 0, 0, _ALLOW)]


def restrict() -> None:
    """Applies to this thread and to all that it starts. It cannot be undone."""
    if platform.machine() not in _MACHINES or struct.calcsize("P") != 8:
        raise OSError(f"there is no system call filter for {platform.machine()}")
    program = _program(*_MACHINES[platform.machine()])
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    set_seccomp, filter_mode = 22, 2
    call("prctl", set_seccomp, filter_mode, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)

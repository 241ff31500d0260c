"""Gives a worker a loopback network, a /tmp and shared memory of its own. See user_namespaces(7)."""

import fcntl
import functools
import os
import socket
import struct
from collections.abc import Iterable
from pathlib import Path

from autograder.grading.sandbox.linux import call

TEMPORARY, SHARED_MEMORY = Path("/tmp"), Path("/dev/shm")
_NEW_USERS = 0x10000000
_NEW = 0x00020000 | 0x08000000 | 0x40000000  # Mounts, System V memory and network.
_READ_ONLY, _BIND, _RECURSIVE, _PRIVATE = 1, 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _HERE, _WHOLE_TREE = 442, -100, 0x8000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


@functools.cache
def are_offered(as_user: bool) -> bool:
    """Tried in another process, because a system may refuse only half way, and there is no way back."""
    if (child := os.fork()) == 0:
        try:
            separate(as_user)
            _mount("tmpfs", SHARED_MEMORY, "tmpfs")
            _make_read_only(SHARED_MEMORY)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def separate(as_user: bool) -> None:
    """Raises OSError in a process that has threads. Only root can do without `as_user`, and can then change user."""
    user, group = os.geteuid(), os.getegid()
    call("unshare", _NEW | (_NEW_USERS if as_user else 0))
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items() if as_user else ():
        Path("/proc/self", name).write_text(text)
    _mount("none", Path("/"), flags=_RECURSIVE | _PRIVATE)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def furnish(
    scratch: Path, temporary: Path, kept: Iterable[Path], secrets: Iterable[Path], megabytes: int, emptied: set[Path]
) -> None:
    """Replaces /tmp, /dev/shm and `emptied`. `scratch` stays in place, and so does `kept`, without its `secrets`."""

    def is_replaced(path: Path) -> bool:
        return any(map(path.is_relative_to, (TEMPORARY, SHARED_MEMORY, *emptied)))

    kept = sorted({path for path in kept if is_replaced(path) and path.exists()})
    own = os.open(scratch, os.O_PATH)
    for secret in secrets:
        if secret.exists() and any(secret.is_relative_to(path.resolve()) for path in kept):
            if secret.is_dir():
                _mount("tmpfs", secret, "tmpfs", options="size=4k")
            else:
                _mount(os.devnull, secret, flags=_BIND)
    opened = {path: os.open(path, os.O_PATH) for path in kept if path.exists()}
    for folder in emptied:
        _mount("tmpfs", folder, "tmpfs", options="size=1m,mode=755")
    _mount(f"/proc/self/fd/{own}/{temporary.relative_to(scratch)}", TEMPORARY, flags=_BIND)
    _mount("tmpfs", SHARED_MEMORY, "tmpfs", options=f"size={megabytes}m")
    for path, descriptor in [*opened.items(), (scratch, own)]:
        source = Path(f"/proc/self/fd/{descriptor}")
        if is_replaced(path):
            (path if source.is_dir() else path.parent).mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.touch()
            _mount(str(source), path, flags=_BIND | _RECURSIVE)
            if path != scratch:
                _make_read_only(path)
        os.close(descriptor)


def _mount(source: str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    call("mount", os.fsencode(source), bytes(target), kind.encode(), flags, options.encode())


def _make_read_only(path: Path) -> None:
    call("syscall", _MOUNT_SETATTR, _HERE, bytes(path), _WHOLE_TREE, struct.pack("4Q", _READ_ONLY, 0, 0, 0), 32)

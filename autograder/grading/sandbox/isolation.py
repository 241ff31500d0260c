"""What a submission may see: Python, the system's libraries, the course's data and its own scratch folder."""

import functools
import os
import site
import socket
import stat
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from autograder.grading.job import Settings, Signal
from autograder.grading.sandbox.scratch import Scratch
from autograder.paths import HIDDEN_CHECKS, PACKAGE, SOLUTIONS

_SYSTEM = ["/usr", "/bin", "/lib", "/lib32", "/lib64", "/nix/store", "/proc", "/sys"]
_SYSTEM_SETTINGS = ["ld.so.cache", "localtime", "passwd", "group", "nsswitch.conf", "os-release", "alternatives"]
_SYSTEM_SETTINGS += ["hosts", "fonts", "mime.types", "ssl/certs", "ssl/openssl.cnf"]
_DEVICES = ["null", "zero", "full", "random", "urandom", "nvidia*", "dri", "kfd", "dxg"]
_KEPT_VARIABLES = (
    *("PATH", "HOME", "LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CONDA_PREFIX"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_HOME", "CUDA_PATH", "XLA_FLAGS", "MPLCONFIGDIR", "XDG_CACHE_HOME"),
    *("SYSTEMROOT", "USERPROFILE", "APPDATA", "USERNAME", "PYTHONUSERBASE"),
)
_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"),
)


def clean_environment() -> dict[str, str]:
    """None of the instructor's tokens or settings. One thread: submissions already run side by side."""
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return (
        kept
        | dict.fromkeys(_THREAD_VARIABLES, "1")
        | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONHASHSEED": "0",
            "PYTHONUTF8": "1",
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",
            # Even with no isolation, pip then finds nothing to install.
            "PIP_NO_INDEX": "1",
        }
    )


@dataclass(frozen=True)
class _View:
    """`roots` can be read, apart from the `secrets` in them. `parts` say the same in Landlock's terms."""

    roots: list[Path]
    secrets: list[Path]
    parts: list[Path]
    listable: list[Path]


@functools.cache
def _view(hidden: tuple[str, ...], data: tuple[str, ...]) -> _View:
    python = [sys.prefix, sys.base_prefix, str(PACKAGE), *site.getsitepackages(), site.getusersitepackages()]
    python += [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    named = [Path(path) for path in [*_SYSTEM, *python, *(f"/etc/{name}" for name in _SYSTEM_SETTINGS)]]
    roots, folders = {path.resolve() for path in named}, [Path(path).resolve() for path in hidden]
    # The names of these are no secret, and Python must be able to list the folders around them.
    solutions = [path.resolve() for path in (SOLUTIONS, *PACKAGE.glob(f"lessons/*/**/{Path(HIDDEN_CHECKS).stem}*"))]
    # Data may lie within a hidden folder. The course has checked that it may be read.
    given = [Path(path) for path in data]
    return _View(
        [*named, *roots, *given],
        folders + solutions,
        [part for root in roots for part in _without(root, folders + solutions)] + given,
        [part for root in roots for part in _without(root, folders)],
    )


def _view_for(settings: Settings, workers: Path) -> _View:
    return _view((*settings.hidden, str(workers)), tuple(settings.data.values()))


def prepare(settings: Settings, workers: Path) -> None:
    """Does once what each worker that is forked from this process would do. Their folders are in `workers`."""
    if sys.platform == "linux" and settings.isolate:
        from autograder.grading.sandbox import landlock, namespaces, seccomp, stand_ins  # noqa: F401

        _view_for(settings, workers)
        namespaces.are_offered(settings.user is None)


def _closed_above(path: Path) -> list[Path]:
    return [folder for folder in path.parents if folder.is_dir() and not folder.stat().st_mode & stat.S_IXOTH]


def become(user: int, scratch: Scratch) -> bool:
    """Gives up being root, unless that user could not run Python or reach the scratch folder."""
    from autograder.grading.sandbox import linux

    scratch.root.parent.chmod(0o711)
    needed = [Path(sys.prefix, "lib"), Path(sys.base_prefix, "lib"), PACKAGE / "grading", scratch.root]
    if any(map(_closed_above, needed)):
        return False
    for path in (scratch.root, *scratch.root.rglob("*")):
        os.lchown(path, user, user)
    linux.become(user)
    return True


class Isolation:
    """Call `separate` while the process has one thread, and `close` once it has opened its GPU."""

    def __init__(self, scratch: Scratch) -> None:
        """Raises OSError where the kernel cannot do it."""
        if not scratch.settings.isolate:
            raise OSError("it is turned off in nbgrader_config.py")
        if sys.platform != "linux":
            raise OSError("it needs Linux")
        from autograder.grading.sandbox import landlock

        try:
            self._version = landlock.version()
        except OSError as error:
            raise OSError(f"this kernel or container does not offer Landlock: {error.strerror}") from None
        self._scratch, self._view = scratch, _view_for(scratch.settings, scratch.root.parent)
        self._is_separate = False

    def separate(self) -> None:
        from autograder.grading.sandbox import namespaces

        scratch, view = self._scratch, self._view
        in_the_way = {namespaces.TEMPORARY, namespaces.SHARED_MEMORY, Path("/")} & set(view.roots)
        same_user = scratch.settings.user is None
        if namespaces.are_offered(same_user) and not in_the_way and len(os.listdir("/proc/self/task")) == 1:
            namespaces.separate(same_user)
            # Another user could not reach a Python that lies in root's home.
            closed = set() if same_user else {one for root in view.roots for one in _closed_above(root)[-1:]}
            megabytes = scratch.settings.limits.memory_megabytes
            namespaces.furnish(scratch.root, scratch.temporary, view.roots, view.secrets, megabytes, closed)
            self._is_separate = True

    def close(self, ask: Callable[[Signal], None]) -> None:
        from autograder.grading.sandbox import landlock, linux, namespaces, seccomp, stand_ins

        view, memory = self._view, namespaces.SHARED_MEMORY
        devices = [device for pattern in _DEVICES for device in Path("/dev").glob(pattern)]
        own = [namespaces.TEMPORARY, memory] if self._is_separate else []
        shared = [] if own or any(secret.is_relative_to(memory) for secret in view.secrets) else [memory]
        signals = self._version >= landlock.SCOPES_SIGNALS
        socket_files = self._version >= landlock.GUARDS_SOCKET_FILES
        families: list[int] = [socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK] if self._is_separate else []
        linux.drop_privileges()
        landlock.restrict(view.parts, [self._scratch.root, *devices, *own], view.listable, shared)
        seccomp.restrict(families + [socket.AF_UNIX] * socket_files, signals=signals, truncation=self._version >= 3)
        if not signals:
            stand_ins.signal_through(ask)
        if not socket_files:
            stand_ins.do_without_socket_files()


def _without(root: Path, secrets: list[Path]) -> Iterator[Path]:
    """Landlock can only allow. To leave out a course under /usr, say, allow everything beside it."""
    if not any(secret.is_relative_to(root) for secret in secrets):
        yield root
    elif root not in secrets:
        for child in root.iterdir():
            if not child.is_symlink():
                yield from _without(child, secrets)

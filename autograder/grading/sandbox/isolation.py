"""What a submission may see of the machine: Python, the system's libraries and its own scratch folder."""

import os
import site
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from autograder.paths import PACKAGE

_SYSTEM = ["/usr", "/bin", "/lib", "/lib32", "/lib64", "/nix/store", "/proc", "/sys"]
_SYSTEM_SETTINGS = ["ld.so.cache", "localtime", "passwd", "group", "nsswitch.conf", "os-release", "alternatives"]
_DEVICES = ["null", "zero", "full", "random", "urandom", "nvidia*", "dri", "kfd", "dxg"]
_KEPT_VARIABLES = (
    *("PATH", "HOME", "LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CONDA_PREFIX"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_HOME", "CUDA_PATH", "XLA_FLAGS", "MPLCONFIGDIR", "XDG_CACHE_HOME"),
    *("SYSTEMROOT", "USERPROFILE", "APPDATA", "USERNAME", "PYTHONUSERBASE"),
)
_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"),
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
            "MPLBACKEND": "agg",
            # Even with no isolation, pip then finds nothing to install.
            "PIP_NO_INDEX": "1",
        }
    )


def isolate(scratch: Path, hidden: Iterable[str]) -> None:
    """Raises OSError where the kernel cannot do it."""
    if sys.platform != "linux":
        raise OSError("it needs Linux")
    from autograder.grading.sandbox import landlock, linux, seccomp

    try:
        landlock.version()
    except OSError as error:
        raise OSError(f"this kernel or container does not offer Landlock: {error.strerror}") from None
    python = [sys.prefix, sys.base_prefix, str(PACKAGE), *site.getsitepackages(), site.getusersitepackages()]
    python += [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    roots = [Path(path).resolve() for path in [*_SYSTEM, *python, *(f"/etc/{name}" for name in _SYSTEM_SETTINGS)]]
    secrets = [Path(path).resolve() for path in (*hidden, str(scratch.parent))]
    linux.drop_privileges()
    landlock.restrict(
        readable=[part for root in roots for part in _without(root, secrets)],
        writable=[scratch, *(device for pattern in _DEVICES for device in Path("/dev").glob(pattern))],
    )
    seccomp.restrict()


def _without(root: Path, secrets: list[Path]) -> Iterator[Path]:
    """Landlock can only allow. To leave out a course under /usr, say, allow everything beside it."""
    if not any(secret.is_relative_to(root) for secret in secrets):
        yield root
    elif root not in secrets:
        for child in root.iterdir():
            if not child.is_symlink():
                yield from _without(child, secrets)

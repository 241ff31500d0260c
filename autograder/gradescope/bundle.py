"""`gradschool gradescope`: writes the zip that Gradescope takes as an autograder."""

import io
import math
import sys
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from autograder.errors import UserError
from autograder.files import write_atomically
from autograder.gradescope.run import COURSE, FILES, PRIVATE, Packed
from autograder.grading.assignment import load_assignment
from autograder.grading.course import Course
from autograder.grading.job import encode
from autograder.paths import HIDDEN_CHECKS, NOTEBOOKS, PACKAGE

# The grader's own needs, and what Colab gives a student's cells.
_NEEDED = ["ipython", "jinja2", "matplotlib", "matplotlib-inline", "msgspec", "numpy", "psutil", "scikit-learn"]
_NEEDED += ["cloudpickle", "python-dateutil", "torch", "tqdm"]
_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
_ONLY_FOR_A_GPU = ("nvidia-", "cuda-", "triton")
_SCRIPTS = ("setup.sh", "run_autograder")
# Megabytes: what to choose in Gradescope, and how much of it the grader and the libraries may take.
_MEMORY, _WITH_TENSORFLOW = (1536, 700), (3072, 1500)
_START_SECONDS, _MAX_MINUTES = 90, 40


def write_bundle(folder: Path, lesson: str, to: Path) -> list[str]:
    """Returns what to tell the instructor."""
    course = Course(folder)
    assignment = load_assignment(course, lesson)
    if reason := assignment.left_to_nbgrader:
        raise UserError(f"{lesson} cannot be graded on Gradescope, because {reason}.")
    if to.is_dir() or (to.exists() and not _is_a_bundle(to)):
        raise UserError(f"{to} is already there, and is not an autograder. Name another file.")
    if any(
        to.resolve().is_relative_to(course.root / name)
        for name in (course.directory.release_directory, course.directory.source_directory)
    ):
        raise UserError(f"{to} would be handed out, and it holds your hidden checks. Name another folder.")
    settings = assignment.settings(course, "cpu")
    modules = {name.partition(".")[0] for name in settings.imports}
    modules |= {"tensorflow", "keras"} if any("tensorflow" in name for name in settings.imports) else set()
    memory, taken = _WITH_TENSORFLOW if "tensorflow" in modules else _MEMORY
    limits = replace(settings.limits, memory_megabytes=min(settings.limits.memory_megabytes, memory - taken))
    # Enough for every answer to be endless, on one core.
    tests = sum(len(master.tests) for master in assignment.masters)
    worst = min(limits.total_seconds, (tests + 2) * limits.cell_seconds) + 2 * _START_SECONDS
    minutes = min(10 * math.ceil(worst / 600), _MAX_MINUTES)
    masters = [replace(master, files={}, solution=None) for master in assignment.masters]
    packed = Packed(masters, replace(settings, limits=limits, hidden=(), data={}), 60 * minutes - _START_SECONDS)

    files = {name: (Path(__file__).parent / name).read_bytes().replace(b"\r\n", b"\n") for name in _SCRIPTS}
    files["python-version"] = "{}.{}\n".format(*sys.version_info).encode()
    files["requirements.txt"] = "".join(f"{line}\n" for line in _pinned(modules)).encode()
    files[f"{PRIVATE}/{COURSE}"] = encode(packed)
    for name, file in assignment.masters[0].files.items():
        files[f"{PRIVATE}/{FILES}/{name}"] = file.read_bytes() if isinstance(file, Path) else file or b""
    files |= {f"package/autograder/{name}": path.read_bytes() for name, path in _package(lesson).items()}
    write_atomically(to, _zipped(files))
    left_out = ", ".join(sorted(set(settings.data.values())))
    return [
        f"Wrote {to}. It holds your hidden checks, so keep it from the students.",
        f"In Gradescope, choose at least {memory / 1024:g} GB of memory, 1 CPU, and a timeout of {minutes} minutes.",
        f"The autograder gives {sum(cell.points or 0 for one in masters for cell in one.tests):g} points. "
        f"A submission may use {limits.memory_megabytes} MB beyond the libraries.",
        *([f"Not in the zip: {left_out}. Put what the tests need in the lesson's folder."] if left_out else []),
    ]


def _is_a_bundle(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return f"{PRIVATE}/{COURSE}" in archive.namelist()


def _package(lesson: str) -> dict[str, Path]:
    """Students' code can read it, so it has no solution, whole or edited."""
    ours = {path.relative_to(PACKAGE).as_posix(): path for path in sorted(PACKAGE.rglob("*"))}
    files = {
        name: path
        for name, path in ours.items()
        if path.suffix in (".py", ".html", ".json") and path.name != HIDDEN_CHECKS and not name.startswith("content/")
    }
    blank = NOTEBOOKS / lesson / f"{lesson}.ipynb"
    return files | ({f"content/notebooks/{lesson}/{blank.name}": blank} if blank.is_file() else {})


def _pinned(modules: Iterable[str]) -> list[str]:
    """The packages that provide `modules` here, and all that those need, each at the version that is installed."""
    providers = metadata.packages_distributions()
    waiting = [*_NEEDED, *(name for module in modules for name in providers.get(module, ()))]
    versions: dict[str, str] = {}
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name in versions or name == "gradschool" or name.startswith(_ONLY_FOR_A_GPU):
            continue
        try:
            package = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue  # conda knows it by another name. pip will choose a version.
        versions[name] = package.version.partition("+")[0]
        needs = map(Requirement, package.requires or ())
        waiting += [one.name for one in needs if not one.marker or one.marker.evaluate({"extra": "", **_LINUX})]
    return sorted(f"{name}=={version}" for name, version in versions.items())


def _zipped(files: dict[str, bytes]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            member = zipfile.ZipInfo(name)
            member.create_system = 3  # Unix, so that the mode counts.
            mode = 0o755 if name in _SCRIPTS else 0o600 if name.startswith(PRIVATE) else 0o644
            member.external_attr = (0o100000 | mode) << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return content.getvalue()

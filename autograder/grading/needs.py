"""What an assignment needs from the machine, as its instructor's own code shows: modules, and data from elsewhere."""

import ast
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from autograder.cell_code import parse
from autograder.errors import UserError
from autograder.grading.course import Course
from autograder.grading.master import Master

_MAX_MODULE = 2**20
_PATH = re.compile(r"""(?:^|(?<=[\s'"=]))(?:~|\.\.)?/[^\s'"*?{};|&]+""")
_NEVER_DATA = ("/proc", "/sys", "/dev", "/etc", "/run", "/var/run", "/usr", "/bin", "/lib")


def _trees(masters: list[Master]) -> Iterator[ast.Module]:
    # A lesson's demonstrations are seldom run.
    cells = [cell for one in masters for cell in one.cells if not (one.is_lesson and cell.role == "fixed")]
    texts = [cell.source.encode() for cell in cells if cell.blank.kind == "code"]
    for name, file in masters[0].files.items():
        if name.endswith(".py") and isinstance(file, Path) and file.stat().st_size < _MAX_MODULE:
            texts.append(file.read_bytes())
    for text in texts:
        with suppress(Exception):
            yield parse(text.decode("utf-8-sig"))


def imports_of(masters: list[Master]) -> tuple[str, ...]:
    """The modules that can be loaded before any submission runs."""
    own = {re.split(r"[/.]", name)[0] for name in masters[0].files}
    found: list[str] = []
    for statement in (statement for tree in _trees(masters) for statement in tree.body):
        if re.search(r"\benviron\b|putenv|_magic\('(set_)?env'", ast.unparse(statement)):
            if isinstance(statement, ast.Assign | ast.Expr):
                break  # A library may read a variable as it loads, so later ones must wait for this statement.
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                found += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                found += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names if alias.name != "*")]
    return tuple(name for name in dict.fromkeys(found) if name.partition(".")[0] not in {*own, "this", "antigravity"})


def data_for(course: Course, masters: list[Master]) -> dict[str, str]:
    """Where each file or folder is that submissions may read, by the path under which they will look for it."""
    lesson = masters[0].lesson
    runs_in, source = course.autograded("student", lesson), course.source(lesson)
    data: dict[str, str] = {}
    for name in course.policy().data:
        path = (course.root / os.path.expanduser(name)).resolve()
        if not path.exists() or _is_private(course, path):
            cause = "holds more than data, such as the course's own work" if path.exists() else "does not exist"
            raise UserError(f"c.Grading.data names {path}, which {cause}. Correct it in nbgrader_config.py.")
        near = path.is_relative_to(course.root.parent)
        data |= {os.path.expanduser(name) if os.path.isabs(name) else str(path): str(path)}
        data |= {os.path.relpath(path, runs_in): str(path)} if near else {}
        data |= {f"~/{path.relative_to(Path.home())}": str(path)} if path.is_relative_to(Path.home()) else {}
    named = {path.name: path for path in source.glob("*") if path.is_symlink() and path.is_dir()}
    for text in (node.value for tree in _trees(masters) for node in ast.walk(tree) if isinstance(node, ast.Constant)):
        if isinstance(text, str) and len(text) < 1000 and "\0" not in text:
            for name in [text, *_PATH.findall(text)]:
                if name.startswith(("/", "~/", "../")) and (name := _existing_part(name, runs_in)):
                    named[name] = Path(os.path.normpath(runs_in / os.path.expanduser(name)))
    for name, path in named.items():
        if not _is_private(course, path := path.resolve()) and not any(map(path.is_relative_to, _NEVER_DATA)):
            data[name] = str(path)
    return data


def _existing_part(name: str, folder: Path) -> str:
    """A path, or its folder if the file's name is completed at run time, as in f"/data/week_{n}.csv"."""
    for part in (name, os.path.dirname(name)):
        if os.path.exists(os.path.normpath(folder / os.path.expanduser(part))):
            return part.rstrip("/")
    return ""


def _is_private(course: Course, path: Path) -> bool:
    around = [course.root, Path.home(), Path(tempfile.gettempdir()), Path("/tmp"), Path(sys.prefix), *course.private]
    return any(one.resolve().is_relative_to(path) for one in around) or any(map(path.is_relative_to, course.private))

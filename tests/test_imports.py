"""Imports point one way, and nothing heavy is imported before it is needed."""

import ast
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from autograder.paths import PACKAGE
from autograder.student.colab import PARTS

_BASE = {"errors", "files", "paths", "cell_code", "source_text"}
_CHECKS = _BASE | {"checking", "lessons", "tensorflow_setup"}
_NOTEBOOK = _CHECKS | {"diagnosis", "display", "learner", "kernel", "notebook"}
MAY_IMPORT = {
    "errors": set(),
    "files": set(),
    "cell_code": set(),
    "source_text": set(),
    "paths": {"errors"},
    "checking": _BASE,
    "tensorflow_setup": _BASE | {"checking"},
    "lessons": _CHECKS,
    "display": _BASE | {"checking", "tensorflow_setup"},
    "proving": _CHECKS,
    "diagnosis": _CHECKS | {"display"},
    "learner": _BASE | {"checking", "display"},
    "kernel": _CHECKS | {"display", "learner"},
    "notebook": _NOTEBOOK,
    "__init__": {"kernel", "notebook"},
    "times": {"errors"},
    "lms": {"errors", "files", "times", "display"},
    "grading": _NOTEBOOK | {"times"},
    "authoring": _NOTEBOOK | {"grading"},
    "student": _NOTEBOOK | {"grading"},
    "classroom": _NOTEBOOK | {"authoring", "grading", "lms", "times"},
    "gradescope": _NOTEBOOK | {"grading"},
    "cli": _NOTEBOOK | {"gradescope", "authoring", "grading", "classroom", "proving", "student"},
    "demo": _CHECKS | {"classroom", "grading", "lms"},
}


def imported(path):
    """The dotted names that a file imports from our package, without "autograder"."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1:] for name in names if name[0] == "autograder" and name[1:] not in ([], ["__version__"]))


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).with_suffix("").parts[0]
        assert {name[0] for name in imported(path)} <= MAY_IMPORT[part] | {part}, path


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {canonicalize_name(Requirement(line).name) for line in project["dependencies"] + extras}
    modules = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                modules |= {name.partition(".")[0] for name in names}
    providers = metadata.packages_distributions()
    found = {module for module in modules if declared & set(map(canonicalize_name, providers.get(module, [])))}
    assert modules - found - sys.stdlib_module_names == {"autograder"}


def test_the_file_for_colab_holds_all_that_a_notebook_imports():
    assert {part.removesuffix(".py") for part in PARTS} == _NOTEBOOK | {"__init__"}


def test_only_the_pages_and_nbgraders_buttons_import_the_pages():
    for path in PACKAGE.glob("classroom/*.py"):
        assert path.stem == "buttons" or ["classroom", "pages"] not in [name[:2] for name in imported(path)], path


def test_no_lesson_imports_another():
    lessons = {path.parent.name for path in PACKAGE.glob("lessons/*/__init__.py")}
    for path in PACKAGE.glob("lessons/*/*.py"):
        assert {name[1] for name in imported(path) if name[0] == "lessons"} & lessons <= {path.parent.name}, path


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import autograder.cli; autograder.cli.app(['--help'], standalone_mode=False)", "torch nbgrader"),
        ("import autograder; autograder.hint('01_zero_grad/train_step')", "nbgrader tensorflow"),
        ("import autograder.classroom.grade, autograder.classroom.pages.report", "torch"),
        ("import IPython, autograder.kernel.set_up, autograder.student.progress", "torch nbgrader msgspec"),
        ("import autograder.lms.senders, autograder.lms.writers", "nbgrader sqlalchemy"),
        ("import autograder.proving.report", "IPython nbformat nbgrader jupytext typer"),
    ],
)
def test_heavy_libraries_wait(code, absent):
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert not set(loaded.splitlines()[-1].split()) & set(absent.split())

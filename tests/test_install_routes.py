"""Each way of installing, in a new environment outside the checkout. These download packages."""

import os
import shutil
import subprocess
import sys

import pytest

from autograder.grading.one_notebook import built_in_master
from autograder.paths import CONTENT, lesson_names
from tests.notebooks import FULL, LESSON, NEVER_CLEARS, hand_in, solved
from tests.test_diagnose import form

pytestmark = pytest.mark.slow


def call(*command, cwd, status=0, path=""):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = os.pathsep.join(filter(None, [str(path), os.environ["PATH"]]))
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, (done.stdout + done.stderr)[-4000:]
    return done.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_pip(tmp_path, route):
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip, gradschool = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/gradschool"
    if route == "wheel":
        call(pip, "wheel", "--no-deps", "--wheel-dir", "dist", CONTENT, cwd=tmp_path)
        (package,) = (tmp_path / "dist").iterdir()
    else:
        package = f"git+{CONTENT.as_uri()}"
    call(pip, "install", "--no-compile", "-c", CONTENT / "constraints.txt", package, cwd=tmp_path)

    call(gradschool, "start", "work", "--no-launch", cwd=tmp_path)
    assert lesson_names(tmp_path / "work", ".ipynb") == lesson_names()
    assert (tmp_path / "venv/etc/ipython/startup/50-gradschool.py").is_file()
    assert f"0/{FULL}" in call(gradschool, "progress", "work", cwd=tmp_path)
    assert "gradschool.zip" in call(gradschool, "start", "colab", "--colab", cwd=tmp_path)
    assert f"0 of {FULL}" in call(gradschool, "check", f"work/{LESSON}/{LESSON}.ipynb", cwd=tmp_path, status=1)
    call(gradschool, "init", "course", cwd=tmp_path)
    hand_in(tmp_path / "course", "ada", solved(train_step=NEVER_CLEARS))
    call(gradschool, "grade", LESSON, cwd=tmp_path / "course")
    assert f"{LESSON},{FULL - 2},{FULL + 2},graded" in call(gradschool, "export", cwd=tmp_path / "course")
    for lesson in lesson_names()[8:]:  # Without the extras.
        hand_in(tmp_path / "course", "ada", solved(lesson), lesson)
        assert "1 graded" in call(gradschool, "grade", lesson, cwd=tmp_path / "course")
        points = sum(cell.points for cell in built_in_master(lesson).tests)
        assert f"{lesson},{points:g}," in call(gradschool, "export", cwd=tmp_path / "course")
    (tmp_path / "train.py").write_text(form("stale-gradients", "-"), encoding="utf-8")
    assert "Old gradients" in call(gradschool, "diagnose", "train.py", cwd=tmp_path, status=1)


@pytest.mark.parametrize("file", ["environment.yml", "environment-pytorch.yml"])
def test_conda(tmp_path, file):
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if not conda:
        pytest.skip("needs micromamba, mamba or conda")
    clone, programs = tmp_path / "clone", tmp_path / "env/bin"
    call("git", "clone", CONTENT, clone, cwd=tmp_path)
    call(conda, "env", "create", "--yes", "--prefix", programs.parent, "--file", file, cwd=clone)
    lessons = [lesson for lesson in lesson_names() if file == "environment.yml" or lesson != "07_gradient_tape"]
    call(programs / "python", "-m", "autograder.proving", *lessons, cwd=clone, path=programs)
    nbval = ["--nbval", "--nbval-current-env", "--nbval-sanitize-with", "tests/nbval.cfg"]
    call(
        programs / "python",
        "-m",
        "pytest",
        "-q",
        *nbval,
        *(f"solutions/{one}" for one in lessons),
        cwd=clone,
        path=programs,
    )

    call(programs / "gradschool", "init", "course", cwd=tmp_path, path=programs)
    hand_in(tmp_path / "course", "ada", solved())
    assert "1 graded" in call(programs / "gradschool", "grade", LESSON, cwd=tmp_path / "course", path=programs)

"""The commands as a new user meets them."""

import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from autograder import __version__
from autograder.cli import app
from autograder.paths import CONTENT, NOTEBOOKS, lesson_names
from tests.notebooks import FULL, LESSON, NEVER_CLEARS, blank, code, hand_in, run, save, solved


def command(*arguments, status=0):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def test_version():
    assert command("--version") == f"gradschool {__version__}\n"


def test_start_again_adds_what_is_missing_and_touches_no_work(tmp_path):
    command("start", tmp_path, "--no-launch")
    assert lesson_names(tmp_path, ".ipynb") == lesson_names()
    assert not (tmp_path / "solutions").exists()
    mine = save(tmp_path / LESSON / f"{LESSON}.ipynb", b"my work")
    (lost := tmp_path / "04_gather/04_gather.ipynb").unlink()
    command("start", tmp_path, "--no-launch", "--with-solutions")
    assert mine.read_bytes() == b"my work"
    assert lost.read_bytes() == (NOTEBOOKS / "04_gather/04_gather.ipynb").read_bytes()
    copies = sorted(path.name for path in tmp_path.glob("solutions/*/*"))
    assert copies == [f"{lesson}_solution.ipynb" for lesson in lesson_names()]


def test_init_works_when_the_environment_is_not_activated(tmp_path):
    run("gradschool", "init", tmp_path / "my course", env=os.environ | {"PATH": os.defpath})
    assert lesson_names(tmp_path / "my course/notebooks", ".ipynb") == lesson_names()


def test_init_never_overwrites_a_course(course):
    before = (course / "gradebook.db").read_bytes()
    assert "nothing was changed" in command("init", course, status=2)
    assert (course / "gradebook.db").read_bytes() == before


def test_grade_outside_a_course_or_for_no_lesson_says_what_to_do(tmp_path, course, monkeypatch, quick):
    monkeypatch.chdir(tmp_path)
    assert "gradschool init" in command("grade", LESSON, status=2)
    monkeypatch.chdir(course)
    assert LESSON in command("grade", "01", status=2)


def test_check_prints_the_documented_object(tmp_path):
    path = save(tmp_path / "mine.ipynb", solved(train_step=NEVER_CLEARS))
    printed = json.loads(run("gradschool", "check", path, "--json", status=1).stdout)
    assert (printed["lesson"], printed["score"], printed["max_score"]) == (LESSON, FULL - 2, FULL)
    first, second = printed["exercises"][:2]
    assert "it should be" in first.pop("message")
    assert first == {
        "name": "train_step",
        "score": 0,
        "max_score": 2,
        "verdict": "failed",
        "mistake": "stale-gradients",
    }
    assert (second["verdict"], second["mistake"]) == ("passed", None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "does not exist"), (b'{"cells": [', "damaged"), ({"cells": [code("1")]}, "not a gradschool lesson")],
)
def test_check_names_what_is_wrong_with_the_file(tmp_path, content, cause):
    if content:
        save(tmp_path / "mine.ipynb", content)
    assert cause in command("check", tmp_path / "mine.ipynb", status=2)


def test_without_tensorflow_its_lesson_says_how_to_install_it(tmp_path, course):
    save(tmp_path / "hide/sitecustomize.py", b"import sys; sys.modules['tensorflow'] = sys.modules['keras'] = None")
    hidden = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "hide"), str(CONTENT)])}
    tape = hand_in(course, "ada", blank("07_gradient_tape"), "07_gradient_tape")
    assert "pip install" in run("gradschool", "check", tape, env=hidden, status=2).stderr
    assert "pip install" in run("gradschool", "grade", "07_gradient_tape", cwd=course, env=hidden, status=2).stderr
    assert not (course / "autograded").exists()
    assert f"{FULL} of {FULL}" in run("gradschool", "check", hand_in(course, "ada", solved()), env=hidden).stdout


def test_an_unsuitable_python_gets_one_line(tmp_path):
    old = save(
        tmp_path / "python", f'#!/bin/sh\n{sys.executable} -c "import sys; sys.version_info = (3, 9); $2"'.encode()
    )
    old.chmod(0o755)
    environment = {"PATH": os.environ["PATH"]}  # Without the settings of a make that runs these tests.
    arguments = ["make", "lab", f"PYTHON={old}", f"VENV={tmp_path}/venv"]
    done = subprocess.run(arguments, cwd=CONTENT, env=environment, capture_output=True, text=True)
    (line,) = (done.stdout + done.stderr).splitlines()
    assert "Python 3.11, 3.12 or 3.13" in line
    assert not (tmp_path / "venv").exists()

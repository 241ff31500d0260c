"""The files of `gradschool start --colab`, in a Python that does not have gradschool."""

import json
import os
import shutil
import site
import subprocess
import sys
import zipfile

import nbformat
import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

from autograder.classroom.grade import grade
from autograder.demo.simulation import with_answers
from autograder.grading.one_notebook import built_in_master
from autograder.paths import lesson_names
from tests.classroom import gradschool
from tests.notebooks import FULL, LESSON, NEVER_CLEARS, cell_of, code, hand_in, run, without_demonstrations

# Colab's own, from its list of packages of 2026-08-19. It has no JupyterLab, nbgrader or msgspec.
PINS = "torch==2.11.* tensorflow==2.20.* keras==3.13.* numpy==2.1.* ipython==7.34.0 ipykernel==6.17.1 traitlets==5.7.1"
ALSO_THERE = "jinja2 matplotlib scikit-learn setuptools"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colab")
    gradschool(folder, "start", folder, "--colab")
    return folder


def solved(files, lesson=LESSON, **answers):
    cells = built_in_master(lesson).cells
    solutions = {cell.grade_id: cell.source for cell in cells if cell.role in ("answer", "written")}
    return with_answers(files / f"{lesson}.ipynb", solutions | answers)


def run_all(notebook, python, folder, **variables):
    """As Colab does it: the first error ends the run, whatever the cell's tags."""
    manager = AsyncKernelManager()
    manager._kernel_spec = KernelSpec(argv=[*python, "-m", "ipykernel_launcher", "-f", "{connection_file}"])
    notebook = nbformat.reads(json.dumps(notebook), as_version=4)
    client = NotebookClient(notebook, km=manager, force_raise_errors=True, timeout=600)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    client.execute(cwd=str(folder), env=environment, cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output for output in outputs if output.get("name") == "stderr"]
    return "\n".join(output.get("text") or output.data.get("text/plain", "") for output in outputs)


def test_there_is_one_file_to_upload_and_no_solution_is_in_anything(files):
    assert sorted(path.name for path in files.iterdir()) == [*(f"{n}.ipynb" for n in lesson_names()), "gradschool.zip"]
    with zipfile.ZipFile(files / "gradschool.zip") as archive:
        contents = {name: archive.read(name).decode() for name in archive.namelist()}
    assert not [name for name in contents if "solutions" in name or name.endswith(("answers.py", "hidden_checks.py"))]
    contents |= {path.name: path.read_text(encoding="utf-8") for path in files.glob("*.ipynb")}
    for name in [name for name in contents if name.endswith(".ipynb")]:
        contents[name] = "\n".join("".join(cell["source"]) for cell in json.loads(contents[name])["cells"])
    everything = " ".join(" ".join(contents.values()).split())
    for lesson in lesson_names():
        for cell in built_in_master(lesson).cells:
            body = cell.source.partition("### BEGIN SOLUTION")[2].partition("### END SOLUTION")[0]
            assert not body or " ".join(body.split()) not in everything, cell.grade_id


def test_a_lesson_runs_from_the_files_alone_and_reaches_its_scoreboard(files, tmp_path):
    shutil.copy(files / "gradschool.zip", tmp_path / "gradschool (1).zip")
    notebook = without_demonstrations(solved(files, train_step=NEVER_CLEARS))
    gan = cell_of(notebook, "gan_step")  # Only a program names this mistake, and the upload has no programs.
    gan["source"] = gan["source"].replace("d_loss.backward()", "(0.5 * d_loss).backward()")
    absent = "import sys; sys.modules.update(dict.fromkeys(['msgspec', 'nbgrader', 'nbconvert', 'jupytext', 'nh3']))"
    notebook["cells"].insert(0, code(absent) | {"id": "absent"})
    last = f"autograder.solution('{LESSON}/accumulate'); autograder.progress(); print(autograder.__file__)"
    notebook["cells"].append(code(last) | {"id": "last"})
    # -S skips the .pth file that makes this checkout importable.
    libraries = os.pathsep.join(site.getsitepackages())
    shown = run_all(notebook, [sys.executable, "-S"], tmp_path, PYTHONPATH=libraries, KAGGLE_KERNEL_RUN_TYPE="Batch")
    expected = ("Old gradients", f"{FULL - 6} of {FULL} points", "holds no solutions", "Go on with train_step")
    assert all(words in shown for words in (*expected, "loss is half of", str(tmp_path / "autograder")))


ASKS_FOR_A_FILE = """import shutil, sys, types
sys.modules["google.colab"] = types.ModuleType("colab")
sys.modules["google.colab.files"] = types.SimpleNamespace(upload=lambda: shutil.copy("../gradschool.zip", "."))
"""


@pytest.mark.parametrize("way", ["dialog", "Kaggle, zipped", "Kaggle, unpacked", "missing"])
def test_the_set_up_cell_finds_the_upload(files, tmp_path, way):
    shutil.copy(files / "gradschool.zip", tmp_path)
    (working := tmp_path / "working").mkdir()
    (given := tmp_path / "input/my-dataset").mkdir(parents=True)
    if way.startswith("Kaggle"):
        (shutil.copy if way.endswith("zipped") else shutil.unpack_archive)(files / "gradschool.zip", given)
    cell = "".join(json.loads((files / f"{LESSON}.ipynb").read_bytes())["cells"][1]["source"])
    cell = cell.replace("/kaggle/input", "../input" if way != "dialog" else "../nothing")
    script = f"{ASKS_FOR_A_FILE * (way == 'dialog')}{cell}\nprint(importlib.util.find_spec('autograder').origin)"
    done = subprocess.run([sys.executable, "-S", "-c", script], cwd=working, env={}, capture_output=True, text=True)
    wanted = "Upload gradschool.zip" if way == "missing" else str(working / "autograder/__init__.py")
    assert wanted in done.stdout + done.stderr


def test_a_notebook_from_colab_is_graded_like_any_other(files, course, quick):
    notebook = solved(files, train_step=NEVER_CLEARS)
    for cell in notebook["cells"]:
        del cell["id"]  # Colab saves an older format.
    hand_in(course, "ada", notebook | {"nbformat_minor": 0})
    result = grade(course, LESSON)["ada"]
    assert (result.score, result.status, result.repairs) == (FULL - 2, "graded", [])


@pytest.mark.slow
def test_stock_nbgrader_grades_it_too(files, course):
    hand_in(course, "ada", solved(files, train_step=NEVER_CLEARS))
    run("nbgrader", "autograde", LESSON, cwd=course)
    run("nbgrader", "export", cwd=course)
    assert f",{FULL - 2}.0," in (course / "grades.csv").read_text()


@pytest.fixture(scope="module")
def colabs_python(tmp_path_factory):
    """Set COLAB_PYTHON to a Python that has the pins already, to save the download."""
    if python := os.environ.get("COLAB_PYTHON"):
        return python
    if not (base := shutil.which("python3.13")):
        pytest.skip("needs python3.13 on PATH, or COLAB_PYTHON")
    folder = tmp_path_factory.mktemp("pins")
    subprocess.run([base, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--no-compile", *PINS.split(), *ALSO_THERE.split()], check=True)
    return str(folder / "bin/python")


@pytest.mark.slow
@pytest.mark.parametrize("lesson", lesson_names())
def test_a_solved_lesson_passes_on_colabs_pins(files, colabs_python, tmp_path, lesson):
    shutil.copy(files / "gradschool.zip", tmp_path)
    shown = run_all(solved(files, lesson), [colabs_python], tmp_path)
    points = sum(cell.points for cell in built_in_master(lesson).tests)
    assert f"{lesson} · {points:g} of {points:g} points" in shown
    assert not [words for words in ("Your code printed", "not checked", "This cell uses") if words in shown], shown

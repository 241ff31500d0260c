"""What only a real GPU can show. `make test-gpu` runs these. A test named "alone" needs the whole card."""

import shutil
import subprocess
import sys
import time

import pytest

from autograder.classroom.grade import grade
from autograder.paths import NOTEBOOKS, SOLUTIONS
from benchmarks.grading import lesson_work
from tests.gpu import LESSONS
from tests.kernels import kernel_in, source_of
from tests.notebooks import FULL, LESSON, RIGHT, add, hand_in, right_after, solved

pytestmark = pytest.mark.gpu

GLOBAL = 'device = "cuda" if torch.cuda.is_available() else "cpu"\n'
HABIT = GLOBAL + right_after("x, y = x.to(device), y.to(device)")
ASSERT = "torch.ones(2, device='cuda').gather(0, torch.tensor([5], device='cuda')).tolist()"
CHECK = f"autograder.check('{LESSON}/train_step')"
FILL = """import torch
kept, size = [], 2**34
while size >= 512:
    try:
        kept.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        size //= 2
"""


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_proof_holds(lesson):
    done = subprocess.run([sys.executable, "-m", "autograder.proving", lesson], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "on cuda:0" in done.stdout


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_closing_run_trains_on_the_gpu(lesson):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(SOLUTIONS / lesson / f"{lesson}.ipynb", as_version=4)
    NotebookClient(notebook).execute(cwd=str(SOLUTIONS / lesson))
    shown = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = " ".join(output.get("text") or output.data.get("text/plain", "") for output in shown)
    assert "checked on cpu" not in text
    assert "cannot use it" not in text
    assert "Training on cuda:0." in text or lesson == "07_gradient_tape"


@pytest.fixture
def kernel(tmp_path):
    with kernel_in(shutil.copytree(NOTEBOOKS / LESSON, tmp_path / LESSON)) as started:
        started.run(source_of("setup_1"))
        yield started


def test_a_device_side_assert_is_explained_and_costs_nothing(kernel):
    kernel.run(HABIT)
    assert "checked on cuda:0" in kernel.run(CHECK).text
    assert "device-side assert" in kernel.run(ASSERT).error
    shown = kernel.run(CHECK)
    assert (shown.error, "4 of 4 cases pass" in shown.text, "Restart the kernel" in shown.text) == ("", True, True)


def test_an_answer_that_stops_only_the_gpu_keeps_its_verdict(kernel):
    kernel.run(right_after(f"if x.is_cuda: {ASSERT}"))
    shown = kernel.run(CHECK)
    assert (shown.error, "Restart the kernel" in shown.text) == ("", True)


def test_a_bad_index_never_reaches_the_gpu(kernel):
    kernel.run(right_after(ASSERT))
    assert "out of bounds" in kernel.run(CHECK).text
    kernel.run(RIGHT)
    assert "checked on cuda:0" in kernel.run(CHECK).text


def test_an_answer_that_fails_only_on_the_gpu_gets_a_caution(kernel):
    kernel.run(right_after("x = x.cpu()"))
    shown = kernel.run(CHECK)
    assert (shown.error, "On cuda:0 it fails" in shown.text) == ("", True)


def test_alone_a_full_gpu_costs_nothing(kernel, course):
    kernel.run(HABIT)
    kernel.run(FILL)
    shown = kernel.run(CHECK)
    assert (shown.error, "memory is full" in shown.text) == ("", True), shown
    hand_in(course, "ada", solved(train_step=HABIT))
    assert grade(course, LESSON, device="cuda")["ada"].score == FULL


def test_alone_a_class_gets_the_same_verdicts_on_both_devices(course, capsys):
    for number, notebook in enumerate(lesson_work("", course, LESSON).different(24)):
        hand_in(course, f"simulated{number}", notebook.encode())
    needs_a_tensor = GLOBAL + "ONE = torch.ones(1, device=device)\n" + right_after("x = x * ONE")
    right = {
        "habit": solved(train_step=HABIT),
        "cuda": solved(train_step=right_after("x, y = x.cuda(), y.cuda()")),
        "cpu": solved(train_step=right_after("x, y = x.cpu(), y.cpu()")),
        "asserts": add(solved(train_step=needs_a_tensor), ASSERT, before="train_step"),
        "greedy": add(solved(train_step=needs_a_tensor), "torch.empty(2**40, device='cuda')", before="train_step"),
        "tf32": add(solved(), "torch.backends.fp32_precision = 'tf32'", before="train_step"),
    }
    for student, notebook in right.items():
        hand_in(course, student, notebook)
    hand_in(course, "looks", solved(train_step=right_after("print('GPU', torch.cuda.is_available())")))

    results, seconds = {}, {}
    for device in ("cpu", "cuda"):
        began = time.perf_counter()
        results[device] = grade(course, LESSON, device=device, force=True, jobs=8)
        seconds[device] = round(time.perf_counter() - began, 1)
    with capsys.disabled():
        print(f"\nSeconds for {len(results['cpu'])} submissions, 8 at a time: {seconds}")

    def verdicts(device):
        return {
            student: (result.status, [(test.score, test.verdict.status, test.verdict.mistake) for test in result.tests])
            for student, result in results[device].items()
        }

    assert verdicts("cpu") == verdicts("cuda")
    assert {student: results["cuda"][student].score for student in right} == dict.fromkeys(right, FULL)
    assert {test.verdict.device for test in results["cuda"]["habit"].tests} == {"cuda:0"}
    assert "again on the CPU" in " ".join(results["cuda"]["asserts"].repairs)
    assert "GPU False" in results["cpu"]["looks"].tests[0].verdict.printed

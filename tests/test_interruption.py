"""Killing the grader, or a Dask worker, loses nothing and leaves nothing behind."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from autograder.classroom.grade import grade
from autograder.errors import UserError
from autograder.grading import cluster
from autograder.grading.job import Settings
from tests.notebooks import FULL, LESSON, NEVER_CLEARS, add, hand_in, program, solved

EXPECTED = {f"s{number}": FULL - 2 * (number % 2) for number in range(8)}


def fill(course):
    for student, score in EXPECTED.items():
        notebook = solved() if score == FULL else solved(train_step=NEVER_CLEARS)
        # The pause makes sure that some are still running when the first is stored.
        hand_in(course, student, add(notebook, "import time\ntime.sleep(0.5)"))


def stored(course):
    query = """select student_id, sum(auto_score), count(*) from submitted_assignment a
        join submitted_notebook n on n.assignment_id = a.id join grade on grade.notebook_id = n.id group by 1"""
    with closing(sqlite3.connect(course / "gradebook.db", timeout=60)) as database:
        rows = database.execute(query).fetchall()
    assert all(cells == 9 for _, _, cells in rows)
    return {student: score for student, score, _ in rows}


def wait_until(condition):
    deadline = time.monotonic() + 180  # Only so that a failure does not hang.
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["SIGKILL", "Ctrl-C"])
def test_a_killed_grader_leaves_nothing_and_a_rerun_finishes(course, tmp_path, quick, how):
    fill(course)
    (tmp_path / "temp").mkdir()
    with subprocess.Popen(
        [program("gradschool"), "grade", LESSON, "--jobs", "2"],
        cwd=course,
        env=os.environ | {"TMPDIR": str(tmp_path / "temp")},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as grader:
        wait_until(lambda: stored(course))
        family = psutil.Process(grader.pid).children(recursive=True)
        grader.send_signal(how)
        assert b"Traceback" not in grader.communicate()[1]
    assert family
    wait_until(lambda: all(map(is_gone, family)))
    assert list((tmp_path / "temp").glob("gradschool-*")) == []
    assert stored(course).items() < EXPECTED.items()
    for student in stored(course):
        assert json.loads((course / "autograded" / student / LESSON / f"{LESSON}.ipynb").read_bytes())["cells"]
    grade(course, LESSON)
    assert stored(course) == EXPECTED


def test_two_graders_at_once_do_not_corrupt_the_course(course):
    fill(course)
    graders = [subprocess.Popen([program("gradschool"), "grade", LESSON], cwd=course) for _ in range(2)]
    assert sorted(grader.wait() for grader in graders) in ([0, 0], [0, 2])
    assert stored(course) == EXPECTED


@pytest.fixture
def dask(tmp_path):
    """A real scheduler and two workers on loopback, in a folder with no course."""
    (folder := tmp_path / "cluster").mkdir()
    with ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
            command += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", "scheduler.json"]
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        start("scheduler", "--port", "0")
        workers = [start("worker", "--nthreads", "1", "--no-nanny", "--local-directory", ".") for _ in range(2)]
        from distributed import Client

        with Client(scheduler_file=str(folder / "scheduler.json"), timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            address = client.scheduler.address
        yield address, workers


def test_a_cluster_gives_the_same_scores_when_a_worker_is_killed(course, dask, monkeypatch):
    address, workers = dask
    fill(course)
    with subprocess.Popen([program("gradschool"), "grade", LESSON, "--scheduler", address], cwd=course) as grader:
        wait_until(lambda: stored(course) or grader.poll() is not None)
        family = [child for worker in workers for child in psutil.Process(worker.pid).children(recursive=True)]
        workers[0].kill()
        assert len(stored(course)) < len(EXPECTED)
    assert grader.returncode == 0
    assert stored(course) == EXPECTED
    wait_until(lambda: all(map(is_gone, family)))

    monkeypatch.setattr(cluster, "installation", lambda lesson: "gradschool 0.0")
    with closing(cluster.ClusterExecutor(Settings(LESSON), address)) as executor, pytest.raises(UserError) as refusal:
        executor.probe()
    assert "Install the same on both" in str(refusal.value)

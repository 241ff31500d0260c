"""Trouble with the machine is no result. Only workers that these tests started are paused or ended."""

import os
import shutil
import signal
import threading
from types import SimpleNamespace

import pytest

from autograder.grading.sandbox import conversation, watch
from tests.classroom import configure, gradschool, standing
from tests.notebooks import LESSON, NEVER_CLEARS, add, hand_in, right_after, solved

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def at_the_marker(monkeypatch):
    """Calls a function with a worker's process id whenever that worker comes to the statement `"marker"`."""

    def watch_for(act):
        receive = conversation.Conversation._receive

        def spy(self):
            if getattr(reply := receive(self), "code", "") == "'marker'":
                act(self._worker.pid)
            return reply

        monkeypatch.setattr(conversation.Conversation, "_receive", spy)
        return lambda: monkeypatch.setattr(conversation.Conversation, "_receive", receive)

    return watch_for


def hand_in_twins(course):
    for student, notebook in {"right": solved(), "wrong": solved(train_step=NEVER_CLEARS)}.items():
        hand_in(course, student, add(notebook, "'marker'", before="train_step"))


def assert_true_marks(course):
    assert [standing(course, student) for student in ("right", "wrong")] == [("22", "graded"), ("20", "graded")]


def test_a_pause_is_not_the_students_time(course, at_the_marker):
    def pause(pid):
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(2.5, os.kill, (pid, signal.SIGCONT)).start()

    configure(course, "c.Grading.cell_seconds = 1")
    at_the_marker(pause)
    hand_in_twins(course)
    assert "repair" not in gradschool(course, "grade", LESSON).stdout
    assert_true_marks(course)


@pytest.mark.parametrize(("how", "said"), [(signal.SIGKILL, "ended from outside"), (signal.SIGSTOP, "kept from")])
def test_a_killed_or_starved_worker_is_tried_again_by_the_next_run(course, at_the_marker, monkeypatch, how, said):
    mend = at_the_marker(lambda pid: os.kill(pid, how))
    hand_in_twins(course)
    hand_in(course, "untouched", solved())
    with monkeypatch.context() as impatient:
        impatient.setattr(conversation, "_LEAST_PATIENCE", 0)
        impatient.setattr(conversation, "patience", lambda seconds: 1)
        output = gradschool(course, "grade", LESSON, status=2).output
    assert said in output and "nothing was stored for: right, wrong" in output
    assert (standing(course, "right"), standing(course, "untouched")) == (("", "not_graded"), ("22", "graded"))
    mend()
    assert "Unchanged since the last run: 1" in gradschool(course, "grade", LESSON).stdout
    assert_true_marks(course)


def test_a_full_disk_is_not_charged_to_the_student(course, monkeypatch):
    hand_in(course, "ada", solved(train_step=right_after("open('/dev/full', 'wb', 0).write(b'x')")))
    hand_in_twins(course)
    with monkeypatch.context() as full:
        full.setattr(
            watch, "shutil", SimpleNamespace(disk_usage=lambda path: shutil.disk_usage(path)._replace(free=9e6))
        )
        assert "is full" in gradschool(course, "grade", LESSON, status=2).output
    assert standing(course, "ada") == ("", "not_graded")
    gradschool(course, "grade", LESSON)
    assert standing(course, "ada") == ("20", "needs_review")
    assert_true_marks(course)

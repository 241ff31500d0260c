"""Limits and isolation, tried on files and a loopback server that the tests set up."""

import os
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from autograder.errors import UserError
from autograder.grading.course import Course
from autograder.grading.executor import LocalExecutor
from autograder.grading.finding import Found
from autograder.grading.job import Job, Settings, Step
from autograder.grading.one_notebook import built_in_master
from autograder.grading.reading import read_notebook
from autograder.grading.sandbox.isolation import _without, clean_environment
from autograder.grading.scoring import score
from autograder.grading.submission import prepare
from autograder.paths import PACKAGE
from tests.classroom import configure
from tests.notebooks import FULL, LESSON, NEVER_CLEARS, add, right_after, save, solved

# Any other reason for having no isolation is a fault of ours, and must not skip the tests.
MACHINES_FAULT = ("it needs Linux", "this kernel or container does not offer", "there is no system call filter")


@pytest.fixture(scope="module")
def attempt(warm):
    """Runs one cell in a worker, and returns its error, or "" if it ran."""

    def run(source, isolate=True, hidden=()):
        with closing(LocalExecutor(Settings(LESSON, isolate=isolate, hidden=hidden), 1, warm)) as executor:
            if isolate and (reason := executor.probe()[0].not_isolated):
                assert reason.startswith(MACHINES_FAULT), reason
                pytest.skip(f"this machine cannot isolate: {reason}")
            return executor.submit(Job([Step("code", 0, source)])).result().results[0].error

    return run


def assert_isolation_forbids(attempt, source):
    assert "PermissionError" in attempt(source)
    assert attempt(source, isolate=False) == ""  # So it was the isolation that stopped it.


@pytest.mark.parametrize(
    "action",
    [
        "(course / 'gradebook.db').read_bytes()",
        "(course / 'submitted/ada/work.ipynb').read_bytes()",
        "os.listdir(course / 'submitted')",
        "(course / 'new.txt').write_text('x')",
        "(course / 'gradebook.db').open('ab').close()",
        "os.truncate(course / 'gradebook.db', 1)",
        "(course / 'gradebook.db').unlink()",
        "os.symlink(course / 'gradebook.db', 'link'); open('link').close()",
        "os.listdir('..')",
    ],
)
def test_files_outside_the_scratch_folder_are_out_of_reach(attempt, tmp_path, action):
    save(tmp_path / "gradebook.db", b"marks")
    save(tmp_path / "submitted/ada/work.ipynb", b"work")
    assert_isolation_forbids(attempt, f"import os, pathlib\ncourse = pathlib.Path({str(tmp_path)!r})\n{action}")


def test_the_installation_cannot_be_opened_for_writing(attempt):
    assert_isolation_forbids(attempt, "import autograder\nopen(autograder.__file__, 'r+').close()")


def test_a_files_permissions_cannot_be_changed(attempt, tmp_path):
    mode = save(tmp_path / "gradebook.db", b"marks").stat().st_mode
    assert attempt(f"import os\nos.chmod({str(tmp_path / 'gradebook.db')!r}, 0)") == ""
    assert (tmp_path / "gradebook.db").stat().st_mode == mode


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_there_is_no_network(attempt, kind):
    with socket.socket(type=kind) as server:
        server.bind(("127.0.0.1", 0))
        if kind == socket.SOCK_STREAM:
            server.listen()
        assert_isolation_forbids(
            attempt, f"import socket\nsocket.socket(type={kind:d}).connect({server.getsockname()})"
        )


def test_other_processes_cannot_be_signalled(attempt):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        assert_isolation_forbids(attempt, f"import os\nos.kill({other.pid}, 0)")
        other.communicate(b"\n")


@pytest.mark.parametrize("option", ["start_new_session=True", "process_group=0"])
def test_a_child_cannot_leave_the_group_that_is_ended_with_the_worker(attempt, option):
    assert_isolation_forbids(attempt, f"import subprocess\nsubprocess.run(['true'], {option})")


def test_the_scratch_folder_works(attempt):
    assert (
        attempt("import shutil, torch\ntorch.save(torch.ones(1), 'a')\nshutil.copy2('a', 'b')\ntorch.load('b')") == ""
    )


def test_the_instructors_environment_is_left_behind(monkeypatch, attempt):
    monkeypatch.setenv("LMS_TOKEN", "secret")
    assert "LMS_TOKEN" not in clean_environment()
    assert "PYTEST_CURRENT_TEST" in os.environ  # So it was when the workers' parent started.
    lines = ["import os", "assert os.environ['HOME'] == os.getcwd()", "assert 'PYTEST_CURRENT_TEST' not in os.environ"]
    assert attempt("\n".join(lines), isolate=False) == ""


def test_a_course_inside_a_readable_folder_is_left_out(tmp_path):
    for name in ("lib/a", "src/course/b", "src/other/c"):
        save(tmp_path / name, b"")
    (tmp_path / "shortcut").symlink_to(tmp_path / "src/course")
    assert set(_without(tmp_path, [tmp_path / "src/course"])) == {tmp_path / "lib", tmp_path / "src/other"}


def test_a_hidden_folder_is_out_of_reach_among_readable_ones(attempt):
    hidden = (str(PACKAGE / "classroom"),)
    assert "PermissionError" in attempt(f"open({str(PACKAGE / 'classroom/grade.py')!r}).close()", hidden=hidden)
    assert attempt(f"open({str(PACKAGE / 'grading/job.py')!r}).close()", hidden=hidden) == ""


def test_a_course_is_isolated_by_default(course):
    assert Course(course).settings(LESSON).isolate


def test_a_course_hides_itself_and_its_exchange(course, tmp_path):
    configure(course, f"c.Exchange.root = {str(tmp_path / 'exchange')!r}")
    assert {str(course), str(tmp_path / "exchange")} <= set(Course(course).settings(LESSON).hidden)


FORKS = ["import os, time", "for _ in range(4):", "    if not os.fork(): break", "time.sleep(60)"]
WRITES = ["import time", "for n in range(4): open(f'f{n}', 'wb').write(bytes(2**19))", "time.sleep(60)"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("lines", "limit", "cause"),
    [(FORKS, {"processes": 3}, "more than 3 processes"), (WRITES, {"disk_megabytes": 1}, "more than 1 MB")],
)
def test_passing_a_limit_costs_one_exercise(scored, lines, limit, cause):
    result = scored(solved(train_step=right_after(*lines)), **limit).result
    assert result.score == FULL - 2
    assert cause in result.tests[0].verdict.note


def test_what_a_quick_scratch_cell_leaves_behind_costs_no_exercise(scored):
    notebook = add(solved(), "\n".join(WRITES[:-1]), after="train_step")
    result = scored(notebook, disk_megabytes=1).result
    assert result.score == FULL
    assert "more than 1 MB" in result.repairs[0]


def test_running_out_of_total_time_is_flagged_and_gives_no_points_unchecked(scored):
    result = scored(add(solved(), "import time\ntime.sleep(1.5)", before="gan_step"), total_seconds=1).result
    assert result.status == "needs_review"
    assert (result.tests[-1].score, "not reached" in result.tests[-1].verdict.note) == (0, True)


def test_cold_workers_give_the_same_result(scored, tmp_path):
    notebook = add(solved(train_step=NEVER_CLEARS), "import os\nos._exit(3)", before="accumulate")
    path = save(tmp_path / "a.ipynb", notebook)
    submission = prepare([built_in_master(LESSON)], [Found(path, read_notebook(path))])
    with closing(LocalExecutor(Settings(LESSON, fork=False))) as executor:
        cold = score(submission, executor.submit(submission.job).result()).result
    assert cold == scored(notebook).result
    assert cold.score == FULL - 2


def test_a_device_that_is_not_there_is_refused(warm):
    with pytest.raises(UserError, match="cannot use the device 'cuda:99'"):
        LocalExecutor(Settings(LESSON, device="cuda:99"), 1, warm).probe()

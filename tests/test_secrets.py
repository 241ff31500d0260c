"""An instructor's own lesson, for marks that count. The students are simulated."""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from autograder.demo.simulation import with_answers
from autograder.grading.course import Course
from autograder.lessons import find_exercise, is_ours
from autograder.paths import lesson_names
from autograder.student.colab import upload
from tests.classroom import configure, gradschool, marks, press, words
from tests.messy import ROWS
from tests.notebooks import LESSON, NEVER_CLEARS, RIGHT, hand_in, right_after, save, solved

OWN = "20_sums"
MORE = """
# %% test="plain" points=1
assert row_sums(torch.ones(2, 3)).tolist() == [3, 3]
### BEGIN HIDDEN TESTS
assert row_sums(torch.full((1, 2), 4321.0)).tolist() == [8642], "HIDDEN 8642"
### END HIDDEN TESTS

# %% question="picture" points=2
### BEGIN SOLUTION
print("MODEL PICTURE")
### END SOLUTION

"""
ANSWERS = {
    "right": "return x @ torch.ones(x.shape[1])",
    "columns": "return x.sum(0)",
    "squeezes": "return x.sum(1).squeeze()",
    "looks": "import os; print(os.getuid(), os.listdir('.')); raise ValueError",
}


def answering(course, body):
    answers = {
        "row_sums": f"def row_sums(x):\n    {body}",
        "picture": "import matplotlib.pyplot as plt\nplt.plot([1]);",
    }
    return with_answers(course / "notebooks" / OWN / f"{OWN}.ipynb", answers)


@pytest.fixture(scope="module")
def taught(new_course, tmp_path_factory):
    course = shutil.copytree(new_course, tmp_path_factory.mktemp("secrets") / "ml101")
    gradschool(course, "new", OWN)
    source = course / "solutions" / OWN / f"{OWN}.py"
    source.write_text(source.read_text().replace("# %% scoreboard", f"{MORE}# %% scoreboard"))
    assert f"with: {OWN}.ipynb, checks.py, signatures.json" in gradschool(course, "build", OWN).stdout
    for student, body in ANSWERS.items():
        hand_in(course, student, answering(course, body), OWN)
    for command in ("grade", "feedback"):
        gradschool(course, command, OWN)
    return course


def unpacked(course, lesson, folder):
    gradschool(course, "gradescope", lesson, "--to", folder / "autograder.zip")
    shutil.unpack_archive(folder / "autograder.zip", folder / "source")
    return folder


def on_gradescope(folder, files):
    shutil.rmtree(folder / "submission", ignore_errors=True)
    (folder / "submission").mkdir()
    for name, content in files.items():
        save(folder / "submission" / name, content)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "source/run_autograder"], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "results/results.json").read_bytes()), done.stdout


@pytest.fixture(scope="module")
def results(taught, tmp_path_factory):
    folder = unpacked(taught, OWN, tmp_path_factory.mktemp("gradescope"))
    theirs = {"checks.py": b"EXERCISES = []"}
    files = {name: theirs | {"a.ipynb": answering(taught, ANSWERS[name])} for name in ("columns", "squeezes", "looks")}
    return {name: on_gradescope(folder, one) for name, one in (files | {"none": {}, "cut": {"a.ipynb": b"{"}}).items()}


def test_hidden_cases_plain_tests_and_code_for_a_person_all_count(taught):
    rows = {student: (row["score"], row["awaiting_manual_mark"]) for student, row in marks(taught).items()}
    assert rows == {"right": ("4", "1"), "columns": ("0", "1"), "squeezes": ("0", "1"), "looks": ("0", "1")}
    for_staff = (taught / "autograded/squeezes" / OWN / f"{OWN}.ipynb").read_text()
    assert all(text in for_staff for text in ("a single row keeps its axis", "HIDDEN 8642", "image/png"))


def test_nothing_that_a_student_gets_holds_a_secret(taught, results):
    received = {path: path.read_bytes() for top in ("notebooks", "feedback") for path in (taught / top).rglob("*.*")}
    received |= {name: json.dumps(report).encode() for name, (report, _) in results.items()}
    with zipfile.ZipFile(io.BytesIO(upload())) as colab:
        received |= {name: colab.read(name) for name in colab.namelist()}
    seed = str(Course(taught).settings(OWN).seed)
    assert len(seed) == 15
    for name, content in received.items():
        secrets = [
            seed,
            "single row keeps",
            "x.sum().reshape(1)",
            "[8642]",
            "HIDDEN 8642",
            "return x.sum(dim=1)",
            "MODEL PICTURE",
        ]
        assert not [secret for secret in secrets if secret.encode() in content], name
    page = words(taught / "feedback/looks" / OWN / f"{OWN}.html")
    assert "'checks.py'" in page and "hidden_checks" not in page and f"{OWN}.py" not in page


def test_gradescope_names_mistakes_and_always_has_a_result(results):
    for report, _ in results.values():
        assert [(test["score"], test["max_score"]) for test in report["tests"]] == [(0, 3), (0, 1)]
    assert "You summed the columns." in results["columns"][0]["tests"][0]["output"]
    assert "a case that only grading has" in results["squeezes"][0]["tests"][0]["output"]
    assert "No notebook" in results["none"][0]["output"] and "cut short" in results["cut"][0]["output"]
    report, said = results["looks"]
    assert ("65534 [" in report["tests"][0]["output"]) == ("runs as another user" in said)


@pytest.mark.slow
def test_the_bundle_in_a_clean_environment_gives_the_messy_class_its_marks(course, tmp_path):
    configure(course, "c.Grading.cell_seconds = 4", "c.Grading.memory_megabytes = 400")
    folder = unpacked(course, LESSON, tmp_path)
    subprocess.run(["bash", "source/setup.sh"], cwd=folder, check=True)
    for student, row in ROWS.items():
        report, said = on_gradescope(folder, row.files)
        assert (report["score"], report["extra_data"]["status"]) == (row.score or 0, row.status), (student, said)


@pytest.mark.slow
@pytest.mark.parametrize("lesson", lesson_names())
def test_each_solved_lesson_gets_full_marks_on_gradescope(course, tmp_path, lesson):
    folder = unpacked(course, lesson, tmp_path)
    subprocess.run(["bash", "source/setup.sh"], cwd=folder, check=True)
    report, said = on_gradescope(folder, {f"{lesson}.ipynb": solved(lesson)})
    assert {test["status"] for test in report["tests"]} == {"passed"}, said
    assert report["extra_data"]["status"] == "graded"


def test_the_courses_seed_makes_the_hidden_inputs(course, quick):
    peeks = right_after(
        "import sys",
        "frame = sys._getframe()",
        "while frame.f_code.co_name != 'judge': frame = frame.f_back",
        "assert frame.f_locals['seed'] < 2",
    )
    hand_in(course, "ada", solved(train_step=peeks))
    assert "ada: 20 of" in gradschool(course, "grade", LESSON).stdout
    configure(course, "c.Grading.pop('seed')")
    assert "ada: 22 of" in gradschool(course, "grade", LESSON).stdout


def test_a_hidden_case_can_be_added_to_one_of_our_exercises(course, quick):
    hidden = "from autograder.checking import expect\nfrom checks import train_step\n"
    hidden += "train_step.case('it has a docstring')(lambda answer, draw: expect(answer.__doc__, 'None.'))"
    save(course / "solutions" / LESSON / "hidden_checks.py", hidden.encode())
    hand_in(course, "ada", solved(train_step=RIGHT))
    hand_in(course, "bo", solved(train_step=right_after("'Steps.'")))
    gradschool(course, "grade", LESSON)
    assert [row["score"] for row in marks(course).values()] == ["20", "22"]


def test_an_instructors_exercise_replaces_ours_but_a_learners_file_is_not_run(tmp_path):
    key = f"{LESSON}/train_step"
    save(tmp_path / "checks.py", b"raise SystemExit('train_step')")
    assert is_ours(LESSON, find_exercise(key, tmp_path))
    save(
        tmp_path / "checks.py",
        b"from autograder.checking import new_exercise\nx = new_exercise('train_step', ['Mine'])",
    )
    assert find_exercise(key, tmp_path).hints == ["Mine"]
    assert is_ours(LESSON, find_exercise(f"{LESSON}/accumulate", tmp_path))


@pytest.mark.parametrize(
    ("name", "content"),
    [(f"{LESSON}_v1.py", b""), ("answers.py.bak", b""), ("rubric.md", b""), ("data/x.txt", b"### BEGIN SOLUTION")],
)
def test_build_stops_at_a_stray_file(course, name, content):
    save(course / "solutions" / LESSON / name, content)
    save(course / "solutions" / LESSON / "data/answers.csv", b"")
    said = gradschool(course, "build", LESSON, status=2).output
    assert f"  {name}: " in said and "answers.csv" not in said
    with pytest.raises(AssertionError, match="students would get"):
        press(course, "generate_assignment")
    assert not (course / "notebooks" / LESSON / name).exists()


@pytest.mark.parametrize(("name", "cause"), [(LESSON, "already a lesson"), ("../x", "cannot name a lesson")])
def test_new_overwrites_nothing(course, name, cause):
    assert cause in gradschool(course, "new", name, status=2).output


def test_the_report_lists_long_rare_identical_answers(course, quick):
    long = right_after("kept = [p.detach().clone() for p in model.parameters() if p.requires_grad and p.dim() > 1]")
    for student, answer in {
        "ada": long,
        "bo": f"# Mine\n{long}",
        "cy": NEVER_CLEARS,
        "di": NEVER_CLEARS,
        "ed": RIGHT,
    }.items():
        hand_in(course, student, solved(train_step=answer))
    gradschool(course, "grade", LESSON)
    gradschool(course, "report", LESSON)
    listed = (
        words(course / "reports" / f"{LESSON}.html").partition("Identical answers")[2].partition("Every student")[0]
    )
    assert all(text in listed for text in ("ada ·", "bo ·", "train_step (2 of 5 answers)")) and listed.count("pts") == 2

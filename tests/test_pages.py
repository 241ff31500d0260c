"""The feedback pages, the report and formgrader's view of one small class. One student puts script everywhere."""

import shutil
from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from nbconvert.filters.markdown_mistune import markdown2html_mistune
from nbgrader.utils import notebook_hash
from playwright.sync_api import expect

from autograder.checking.verdict import CaseResult, Finding, Picture, Verdict
from autograder.classroom.marks import Mark
from autograder.classroom.pages.answers import answer_to
from autograder.classroom.pages.outline import Question
from autograder.display.student_text import as_markdown
from autograder.grading.one_notebook import built_in_master
from autograder.grading.result import Result
from autograder.grading.result import TestResult as OneTest
from autograder.lms.people import Student
from tests.browser import browser, formgrader_at, local_page  # noqa: F401
from tests.classroom import NOTEBOOK, book, collect, enrol, feedback_page, gradschool, mark_by_hand, marks, words
from tests.notebooks import (
    LESSON,
    NEVER_CLEARS,
    PEEKS,
    add,
    blank,
    cell_of,
    hand_in,
    markdown,
    remove,
    right_after,
    run,
    save,
    solved,
)

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def script(place):
    return f"<img src=x onerror=window.ran='{place}'>"


def hostile_notebook():
    written = f"Code `a<b`, maths $x<y$, ![](attachment:p.png) ![](attachment:gone) {script('answer')}"
    notebook = solved(
        train_step=right_after(f'print("{script("printed")}")', f'raise ValueError("{script("exception")}")'),
        none_or_zeros=f"{written}\n\n<script>window.ran='tag'</script>\n\n[link](javascript:window.ran='link')",
    )
    cell_of(notebook, "none_or_zeros")["attachments"] = {"p.png": {"image/png": PIXEL}}
    add(notebook, markdown(f"# {script('markdown')}"))
    add(notebook, markdown(script("raw")) | {"cell_type": "raw"})
    return add(notebook, f'from IPython.display import HTML\ndisplay(HTML("{script("output")}"))')


@pytest.fixture(scope="module")
def course(new_course, warm, tmp_path_factory):
    course = shutil.copytree(new_course, tmp_path_factory.mktemp("pages") / "ml101")
    enrol(course, f"id,first,last\nada,Ada,Ek\nbo,Bo,Li\ncy,Cy,Do\ndee,Dee,Fa\neve,Eve,{script('name')}\nflo,Flo,Go\n")
    download = {
        f"ada/{NOTEBOOK}": remove(solved(train_step=NEVER_CLEARS), "accumulate_test"),
        f"bo/{NOTEBOOK}": blank(),
        f"cy/{NOTEBOOK}": solved(train_step=PEEKS),
        f"dee/{NOTEBOOK}": b"{",
    }
    collect(course, download)
    hand_in(course, "eve", hostile_notebook()).rename(course / "submitted/eve" / LESSON / f"{script('file')}.ipynb")
    save(course / "submitted/eve" / LESSON / f"{script('damaged')}.ipynb", b"{")
    save(course / "submitted/ada" / LESSON / "submission_secret.txt", b"from the exchange")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autograder.classroom.grade.make_launcher", lambda lesson: warm)
        gradschool(course, "grade", LESSON)
    mark_by_hand(course, "ada", 1.5, "Nearly: say <why>.")
    gradschool(course, "feedback", LESSON)
    gradschool(course, "report", LESSON)
    return course


def test_feedback_has_the_code_the_mistake_its_picture_repairs_and_comments(course):
    page = words(feedback_page(course, "ada"))
    assert " ".join(NEVER_CLEARS.split()) in page
    for expected in ("21.5 / 24", "Yours", "Expected", "accumulate_test was missing", "Nearly: say <why>."):
        assert expected in page
    assert "could not be read" in words(feedback_page(course, "dee"))
    assert "no notebook from you" in words(feedback_page(course, "flo"))


def test_feedback_has_no_solution_and_nothing_of_a_hidden_case(course):
    cells = [cell for cell in built_in_master(LESSON).cells if cell.role in ("answer", "written")]
    longest_lines = [max(cell.source.splitlines(), key=len).strip() for cell in cells]
    assert not [line for line in longest_lines if line in words(feedback_page(course, "bo"))]
    assert "HIDDEN INPUT" in (course / "autograded/cy" / LESSON / NOTEBOOK).read_text(encoding="utf-8")
    page = words(feedback_page(course, "cy"))
    assert "but not on the others" in page
    assert "HIDDEN INPUT" not in page and "hidden=True" not in page


def given_to_the_page(verdict, test):
    result = Result("graded", [OneTest(test.grade_id, "train_step", 0, 2, verdict)])
    mark = Mark(Student("ada"), LESSON, 2, "graded", result=result)
    return repr(answer_to(Question("train_step", "", graded={test.grade_id: test}), mark).verdicts)


def test_no_part_of_a_hidden_failure_is_given_to_the_page():
    finding = Finding("SECRET", picture=Picture("SECRET", [], []), code=("SECRET",))
    verdict = Verdict("key", "failed", (CaseResult("case", finding, printed="SECRET"),), printed="SECRET")
    test = built_in_master(LESSON).tests[0]
    assert given_to_the_page(verdict, test).count("SECRET") == 5
    assert "SECRET" not in given_to_the_page(replace(verdict, hidden=True), test)


def test_the_error_of_an_instructors_plain_test_is_shown_only_if_it_has_no_hidden_part():
    verdict = Verdict("key", "failed", note="AssertionError: it should be SECRET")
    test = replace(built_in_master(LESSON).tests[0], check="")
    assert "SECRET" not in given_to_the_page(verdict, test)
    assert "SECRET" in given_to_the_page(verdict, replace(test, source=test.blank.source))


def test_the_pages_forbid_script_and_requests_by_their_policy(course):
    for path in (feedback_page(course, "eve"), course / "reports" / f"{LESSON}.html"):
        head = BeautifulSoup(path.read_text(encoding="utf-8").partition("<body>")[0], "html.parser")
        (policy,) = head.select("meta[http-equiv=Content-Security-Policy]")
        assert policy["content"] == "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def test_nbgrader_releases_the_pages_even_if_some_work_came_another_way(course):
    run("nbgrader", "release_feedback", LESSON, cwd=course)
    released = (
        course / "exchange/ml101/feedback" / f"{notebook_hash(secret='from the exchange', notebook_id=LESSON)}.html"
    )
    assert released.read_bytes() == feedback_page(course, "ada").read_bytes()


def test_the_report_counts_the_class(course):
    page = words(course / "reports" / f"{LESSON}.html")
    for expected in (
        "4 of 6students have a mark",
        "20 / 24median",
        "train_step 0% 0 3 1",
        "accumulate 75% 3 0 1",
        "backward() addsseen in train_step (1)",
        "train_step fails the case",
        "To review: 1.",
        "Unreadable: 1.",
        "No notebook: 1.",
        "Bo Li bo · 0 pts",
    ):
        assert expected in page


@pytest.mark.parametrize(
    "source",
    [
        "`<script>\n\n`<script>x</script>",
        "$$\n\n<script>x</script>\n\n$$",
        '```"><script>x</script>\ny\n```',
        "[a]: javascript:x\n\n[a]",
        '![x](data:image/png;base64,AA"onerror="x)',
        "![x](https://example.invalid/who_reads.png)",
        "</div>\r\r<script>x</script>",
        "[" * 30_000 + "<script>x</script>",
    ],
    ids=range(8),
)
def test_markdown_stays_harmless_when_formgrader_renders_it_again(source):
    tags = BeautifulSoup(markdown2html_mistune(as_markdown("markdown", source, {})), "html.parser").find_all()
    assert {tag.name for tag in tags} <= {"div", "p", "pre", "code", "span", "a"}
    assert {name for tag in tags for name in tag.attrs} <= {"rel", "style"}


def assert_is_only_text(page, *places):
    assert page.evaluate("window.ran") is None
    assert page.locator("[onerror], [href^=javascript]").count() == 0
    for place in places:
        assert f"window.ran='{place}'" in page.locator("body").text_content()


def test_no_script_runs_in_our_pages(course, browser):  # noqa: F811
    # The pages also forbid script by their policy. That is switched off, so that the escaping is what is tested.
    page, requests = local_page(browser, bypass_csp=True), []
    page.on("request", lambda request: requests.append(request.url))
    addresses = [feedback_page(course, "eve").as_uri(), (course / "reports" / f"{LESSON}.html").as_uri()]
    page.goto(addresses[0])
    assert_is_only_text(page, "name", "file", "answer", "tag", "markdown", "raw", "exception", "output")
    page.goto(addresses[1])
    assert_is_only_text(page, "name", "file", "damaged")
    assert [url for url in requests if not url.startswith("data:")] == addresses

    page.set_content(script("unescaped"))  # The same text does run where nothing escapes it.
    page.wait_for_function("window.ran == 'unescaped'")


@pytest.mark.parametrize("width", [360, 390])
def test_the_pages_fit_a_phone(course, browser, width):  # noqa: F811
    page = local_page(browser, viewport={"width": width, "height": 700})
    for path in (feedback_page(course, "ada"), feedback_page(course, "eve"), course / "reports" / f"{LESSON}.html"):
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
        # Lesson 3 has the longest names.
        page.evaluate("document.querySelectorAll('.name code').forEach(one => one.append('_of_the_first_bad_step'))")
        too_wide = "one => !one.closest('.gradschool table') && one.getBoundingClientRect().right > innerWidth"
        assert (
            page.evaluate(f"[...document.querySelectorAll('body *')].filter({too_wide}).map(one => one.outerHTML)")
            == []
        )
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_partial_mark_is_shown_as_partial(course):
    page = words(feedback_page(course, "ada"))
    assert "◐ none_or_zeros 1.5 / 2" in page and "✗ train_step 0 / 2" in page


def test_formgrader_shows_our_grading_safely_and_its_marks_survive(course, browser, formgrader_at, quick):  # noqa: F811
    with book(course) as gradebook:
        submission = gradebook.find_submission_notebook(LESSON, LESSON, "eve").id
    page, formgrader = formgrader_at(course)
    page.goto(f"{formgrader}/gradebook/{LESSON}/{LESSON}")
    page.locator(f"a[href*='{submission}']").first.wait_for(state="attached")
    assert_is_only_text(page, "name")

    page.goto(f"{formgrader}/submissions/{submission}/")
    expect(page.locator("input#accumulate_test")).to_have_attribute("placeholder", "3", timeout=60_000)
    assert_is_only_text(page, "name", "file", "answer", "tag", "markdown", "raw", "exception", "printed", "output")
    answer = page.locator(".nbgrader_cell", has=page.locator("input#none_or_zeros"))
    assert answer.locator("code").inner_text() == "a<b"
    assert "$x<y$" in answer.inner_text()
    assert answer.locator("img").evaluate("picture => picture.naturalWidth") == 1

    with page.expect_response(lambda response: response.request.method == "PUT" and response.ok):
        page.locator("input#none_or_zeros").fill("0.5")
        page.locator("input#none_or_zeros").blur()
    gradschool(course, "grade", LESSON, "--force")
    assert marks(course)["eve"]["score"] == "20.5"

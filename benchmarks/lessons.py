"""Runs each solved lesson in a real kernel, then times each of its checks in that warm kernel."""

import json
import statistics
import sys
import time

import nbformat
from nbclient import NotebookClient

from autograder.paths import SOLUTIONS, lesson_names

_MEASURE = """
import json, resource, sys, time
from IPython.utils.capture import capture_output

_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
_seconds = {{}}
for _key in {keys!r}:
    _began = time.perf_counter()
    with capture_output():
        autograder.check(_key)
    _seconds[_key] = time.perf_counter() - _began
print(json.dumps([_peak, _seconds]))
"""


def measure(lesson: str) -> dict[str, float]:
    """Prints the lesson's row, and returns the seconds of each check."""
    notebook = nbformat.read(SOLUTIONS / lesson / f"{lesson}.ipynb", as_version=4)
    keys = [f"{lesson}/{exercise}" for exercise in notebook.metadata.gradschool.points]
    notebook.cells.append(probe := nbformat.v4.new_code_cell(_MEASURE.format(keys=keys)))
    starts: list[float] = []
    began = time.perf_counter()
    client = NotebookClient(notebook, extra_arguments=["--log-level=ERROR"])
    client.on_cell_execute = lambda **_: starts.append(time.perf_counter())
    client.execute(cwd=str(SOLUTIONS / lesson))
    peak, checks = json.loads(probe.outputs[-1].text)
    median, slowest = statistics.median(checks.values()), max(checks.values())
    print(f"| {lesson} | {starts[-1] - began:.0f} | {peak / 1e9:.2f} | {median:.3f} | {slowest:.3f} |", flush=True)
    return checks


def main() -> None:
    print("| Lesson | Solved lesson (s) | Peak memory (GB) | Median check (s) | Slowest check (s) |")
    print("|---|---|---|---|---|")
    checks = [seconds for lesson in sys.argv[1:] or lesson_names() for seconds in measure(lesson).values()]
    print(f"\nAll {len(checks)} checks: median {statistics.median(checks):.3f} s, slowest {max(checks):.3f} s.")


if __name__ == "__main__":
    main()

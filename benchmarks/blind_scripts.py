"""Scores `diagnose` on a folder of scripts: faulty_*.py with `# FAULT` on its lines, mended_*.py and correct_*.py."""

import contextlib
import multiprocessing
import os
import sys
from pathlib import Path

from autograder.diagnosis.running import diagnose_file

Found = list[tuple[str, str, int]]


def _findings(path: Path) -> tuple[Found, list[str]]:
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
        report = diagnose_file(path, [])
    trouble = [report.error, *(what for what in report.not_checked if "failed to follow" in what)]
    return [(one.severity, one.mistake.slug, one.place.line) for one in report.findings], list(filter(None, trouble))


def score(folder: Path) -> None:
    paths = sorted(folder.glob("*.py"))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "autograder.diagnosis.rules.tape"])
    with context.Pool(maxtasksperchild=1) as pool:
        results = dict(zip(paths, pool.map(_findings, paths, chunksize=1), strict=True))
    counts = dict.fromkeys(("faulty", "found", "as a fault", "at the line", "correct", "false fault", "false doubt"), 0)
    for path, (found, trouble) in results.items():
        marked = [number for number, line in enumerate(path.read_text().splitlines(), 1) if "# FAULT" in line]
        has_fault, at_line = any(one[0] == "fault" for one in found), any(one[2] in marked for one in found)
        if path.name.startswith("faulty"):
            adds = {"faulty": True, "found": bool(found), "as a fault": has_fault, "at the line": at_line}
        else:
            adds = {"correct": True, "false fault": has_fault, "false doubt": bool(found) and not has_fault}
        counts |= {name: counts[name] + more for name, more in adds.items()}
        print(path.stem, marked, found, *trouble) if marked or found or trouble else None
    print(", ".join(f"{name}: {count}" for name, count in counts.items()))


if __name__ == "__main__":
    score(Path(sys.argv[1]).resolve())

"""The file beside a notebook that holds the latest result of each test cell, and the hints taken."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from autograder.files import write_atomically
from autograder.paths import PROGRESS_SUFFIX

FORMAT = 1


@dataclass(frozen=True)
class Latest:
    """`code` has a digest of the answer that was checked and of each helper. `saved` is the notebook's time then."""

    status: str
    summary: str
    code: dict[str, str]
    saved: int


@dataclass
class Record:
    """Both are by the exercise's id."""

    results: dict[str, Latest] = field(default_factory=dict)
    hints: dict[str, int] = field(default_factory=dict)


def record_path(folder: Path, lesson: str) -> Path:
    return folder / f".{lesson}{PROGRESS_SUFFIX}"


def read_record(folder: Path, lesson: str) -> Record:
    """A missing or damaged record is an empty one. Running the test cells makes it again."""
    try:
        stored = json.loads(record_path(folder, lesson).read_bytes())
        results = {
            name: Latest(str(one["status"]), str(one["summary"]), dict(one["code"]), int(one["saved"]))
            for name, one in stored["results"].items()
        }
        return Record(results, {name: int(count) for name, count in stored["hints"].items()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return Record()


def write_record(folder: Path, lesson: str, record: Record) -> None:
    write_atomically(record_path(folder, lesson), json.dumps({"format": FORMAT} | asdict(record), indent=1).encode())

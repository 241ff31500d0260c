"""Reads the time at which a submission was handed in."""

import re
from datetime import UTC, datetime
from pathlib import Path

from autograder.errors import UserError

TIMESTAMP = "timestamp.txt"


def read_timestamp(folder: Path) -> datetime | None:
    """In UTC and with no zone, as the gradebook stores it. nbgrader's own parser misreads offsets."""
    path = folder / TIMESTAMP
    if not path.is_file() or path.is_symlink():
        return None
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        written = file.read(100).strip()
    try:
        moment = datetime.fromisoformat(re.sub(r" *(UTC|GMT)$| +(?=[+-]\d\d:?\d\d$)", "", written))
    except ValueError:
        raise UserError(f"{TIMESTAMP} holds {written!r}. Write the time as 2026-01-30 23:59:00 UTC.") from None
    return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment

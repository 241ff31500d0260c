"""Reads times. nbgrader's own parser misreads offsets, "PM" and misspelt zones, so it is never given text."""

import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from zoneinfo import ZoneInfo

from autograder.errors import UserError

TIMESTAMP = "timestamp.txt"
_TIME = re.compile(r"(.+?)[ T](\d\d?:\d\d(?::\d\d(?:\.\d+)?)?)\s*(?:([AP])\.?M\b\.?)?\s*(.*)", re.IGNORECASE)
# Only days that cannot be misread: 01/02/2026 is January in one country and February in another.
_DAYS = ("%Y-%m-%d", "%d %B %Y", "%B %d %Y", "%A %d %B %Y", "%A %B %d %Y")


def find_zone(name: str) -> tzinfo:
    """Abbreviations are refused: CST is the name of three zones, and EST is often written in summer."""
    if name.upper() in ("UTC", "GMT", "Z"):
        return UTC
    with suppress(ValueError, KeyError, OSError):
        if offset := re.fullmatch(r"(?:UTC|GMT)? ?([+-]\d\d):?(\d\d)?", name):
            return datetime.strptime(offset[1] + (offset[2] or "00"), "%z").tzinfo or UTC
        if "/" in name:
            return ZoneInfo(name)
    raise UserError(f"{name!r} is not a time zone that can be read safely. Write it as America/New_York, UTC or -0500.")


def parse_time(written: str, zone: tzinfo | None, *, earliest: bool = False) -> datetime:
    """In UTC and with no zone, as the gradebook stores it. `zone` is for a time that names none.

    An hour comes twice when the clocks go back. `earliest` then takes the first, in place of an error.
    """
    parts = _TIME.fullmatch(" ".join(written.replace(",", " ").split()))
    moment = _wall_clock(parts[1], parts[2], parts[3]) if parts else None
    if not (parts and moment):
        raise UserError(f"{written!r} is not a day and a time. Write it as 2026-01-30 23:59 America/New_York.")
    zone = find_zone(parts[4]) if parts[4] else zone
    if zone is None:
        raise UserError(
            f"{written!r} has no time zone. Add one, such as America/New_York, "
            "or set c.Grading.timezone in nbgrader_config.py."
        )
    readings = {moment.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1)}
    if len(readings) > 1 and not earliest:
        raise UserError(f"The clocks change at {written!r}, so it is not one moment. Give an offset, such as -0500.")
    return min(readings).replace(tzinfo=None)


def _wall_clock(day: str, clock: str, half: str | None) -> datetime | None:
    form = ("%I" if half else "%H") + ":%M" + (":%S" if clock.count(":") > 1 else "") + (".%f" if "." in clock else "")
    for day_form in _DAYS:
        with suppress(ValueError):
            moment = datetime.strptime(f"{day} {clock} {half or 'A'}M", f"{day_form} {form} %p")
            return moment if 1970 < moment.year < 9999 else None
    return None


def show_time(moment: datetime, zone: tzinfo | None) -> str:
    local = moment.replace(tzinfo=UTC).astimezone(zone or UTC)
    return local.strftime("%a %d %b %Y, %H:%M:%S %Z" if local.second else "%a %d %b %Y, %H:%M %Z")


def timestamp_bytes(moment: datetime) -> bytes:
    """The content of a timestamp.txt, for a time in UTC."""
    return f"{moment} UTC".encode()


def read_timestamp(folder: Path, zones: Iterable[tzinfo] = ()) -> datetime | None:
    """The time at which a submission was handed in. As in nbgrader, one with no zone is in UTC.

    nbgrader's exchange ends it in an abbreviation. That is safe to read if one of `zones` used it at the time.
    """
    path = folder / TIMESTAMP
    if not path.is_file() or path.is_symlink():
        return None
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        written = file.read(100).strip()
    with suppress(UserError):
        return parse_time(written, UTC, earliest=True)
    clock, _, abbreviation = written.rpartition(" ")
    for zone, fold in itertools.product(zones, (0, 1)):
        with suppress(UserError):
            if (moment := parse_time(clock, UTC).replace(tzinfo=zone, fold=fold)).tzname() == abbreviation:
                return moment.astimezone(UTC).replace(tzinfo=None)
    raise UserError(f"{TIMESTAMP} holds {written!r}. Write the time as 2026-01-30 23:59:00 UTC.")

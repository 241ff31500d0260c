"""Reads times. nbgrader's own parser misreads offsets, "PM" and misspelt zones, so it is never given text."""

import calendar
import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from pathlib import Path
from zoneinfo import ZoneInfo

from dateutil import parser

from autograder.errors import UserError

TIMESTAMP = "timestamp.txt"
# dateutil knows no zone by name, and takes UTC+9 for nine hours behind. So the zone is taken off first.
_ZONE = re.compile(
    r"(?P<clock>.*\d(?::\d\d(?:\.\d+)?|(?= ?[ap]\.?m\b))(?: ?[ap]\.?m\b\.?)?+) ?\(?(?P<zone>[a-z][\w/+-]*(?::\d\d)?"
    r"|(?:(?:utc|gmt) ?)?[+-]\d[\d:]*)\)?",
    re.IGNORECASE,
)
_DAY_IN_NUMBERS = re.compile(r"(?<![\d:/.-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)\b")


def find_zone(name: str) -> tzinfo:
    """Abbreviations are refused: CST is the name of three zones, and EST is often written in summer."""
    if name.upper() in ("UTC", "GMT", "Z"):
        return UTC
    if name.upper() == "AOE":
        return timezone(timedelta(hours=-12))
    with suppress(ValueError, KeyError, OSError):
        if offset := re.fullmatch(r"(?:UTC|GMT)? ?([+-])(\d\d?)(?::?([0-5]\d))?", name, re.IGNORECASE):
            return timezone(int(f"{offset[1]}1") * timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0)))
        if "/" in name:
            return ZoneInfo(name)
    raise UserError(f"{name!r} is not a time zone that can be read safely. Write it as America/New_York, UTC or -0500.")


def day_comes_first(times: Iterable[str]) -> bool | None:
    """What a column of times shows about the order in 3/4/2026. None if it shows nothing, or both."""
    days = [(int(day[1]), int(day[3])) for day in map(_DAY_IN_NUMBERS.search, times) if day]
    orders = {first > 12 for first, second in days if max(first, second) > 12}
    return orders.pop() if len(orders) == 1 else None


def parse_time(
    written: str,
    zone: tzinfo | None,
    *,
    earliest: bool = False,
    day_first: bool | None = None,
    known: Iterable[tzinfo] = (),
) -> datetime:
    """In UTC and with no zone, as the gradebook stores it. `zone` is for a time that names none.

    An abbreviation is read only if `zone`, or one of `known`, used it at that time. An hour comes twice when the
    clocks go back. `earliest` then takes the first, in place of an error.
    """
    text = re.sub(r"(?<![mM])\.$", "", " ".join(written.split()))
    parts = _ZONE.fullmatch(text)
    clock, named = (parts["clock"], parts["zone"]) if parts else (text, "")
    moment = _wall_clock(clock, written, day_first)
    for one, fold in itertools.product(filter(None, (zone, *known)), (0, 1)):
        if named.isalpha() and (local := moment.replace(tzinfo=one, fold=fold)).tzname() == named.upper():
            return local.astimezone(UTC).replace(tzinfo=None)
    zone = find_zone(named) if named else zone
    if zone is None:
        raise UserError(
            f"{written!r} has no time zone. Add one, such as America/New_York, "
            "or set c.Grading.timezone in nbgrader_config.py."
        )
    readings = {moment.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1)}
    if len(readings) > 1 and not earliest:
        raise UserError(f"The clocks change at {written!r}, so it is not one moment. Give an offset, such as -0500.")
    return min(readings).replace(tzinfo=None)


def _wall_clock(text: str, written: str, day_first: bool | None) -> datetime:
    unreadable = UserError(f"{written!r} is not a day and a time. Write it as 2026-01-30 23:59 America/New_York.")
    orders = [False] if not _DAY_IN_NUMBERS.search(text) else [False, True] if day_first is None else [day_first]
    readings = set()
    for order in orders:
        try:
            # What the text leaves out comes from the default, so two defaults must give the same time.
            one, other = (
                parser.parse(
                    text, default=default, dayfirst=order, tzinfos=lambda name, offset: UTC if name or offset else None
                )
                for default in (datetime(2001, 1, 1, 1), datetime(2002, 3, 20, 2))
            )
        except (ValueError, OverflowError):
            raise unreadable from None
        if (
            one != other
            or one.tzinfo
            or not 1970 < one.year < 9999
            or not re.search(r"\d:\d\d|\d ?[apAP]\.?[mM]", text)
        ):
            raise unreadable
        readings.add(one)
    named = [number for number, day in enumerate(calendar.day_abbr) if re.search(rf"\b{day}", text, re.IGNORECASE)]
    fitting = sorted(one for one in readings if not named or one.weekday() == named[0])
    if not fitting:
        raise UserError(f"{written!r} names the wrong day of the week: {min(readings):%d %B %Y is a %A}. Correct it.")
    if len(fitting) > 1:
        both = " or ".join(f"{one.day} {one:%B %Y}" for one in fitting)
        raise UserError(f"{written!r} could be {both}. Write the day as {fitting[0]:%Y-%m-%d}, or name the month.")
    return fitting[0]


def show_time(moment: datetime, zone: tzinfo | None) -> str:
    local = moment.replace(tzinfo=UTC).astimezone(zone or UTC)
    return local.strftime("%a %d %b %Y, %H:%M:%S %Z" if local.second else "%a %d %b %Y, %H:%M %Z")


def timestamp_bytes(moment: datetime) -> bytes:
    """The content of a timestamp.txt, for a time in UTC."""
    return f"{moment} UTC".encode()


def read_timestamp(folder: Path, zones: Iterable[tzinfo] = ()) -> datetime | None:
    """The time at which a submission was handed in. As in nbgrader, one with no zone is in UTC.

    nbgrader's exchange ends it in an abbreviation of one of `zones`.
    """
    path = folder / TIMESTAMP
    if not path.is_file() or path.is_symlink():
        return None
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        written = file.read(100).strip()
    try:
        return parse_time(written, UTC, earliest=True, known=zones)
    except UserError:
        raise UserError(f"{TIMESTAMP} holds {written!r}. Write the time as 2026-01-30 23:59:00 UTC.") from None

"""Recognises how Canvas, Moodle and Blackboard name the files in a download, and groups them by sender."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from autograder.lms.archive import Entry
from autograder.lms.people import Directory

Layout = Literal["canvas", "moodle", "blackboard", "gradescope", "plain"]

_MOODLE = re.compile(r"(?P<who>.*?)_(?P<id>\d+)_assignsubmission_[a-z]+(?:_(?P<file>.*))?")
_BLACKBOARD = re.compile(r"(?P<who>.+?)_attempt_(?P<version>\d{4}(?:-\d\d){5})(?:_(?P<file>.+)|\.txt)")
# A file's id never starts with 0, which tells it from the number of a lesson.
_CANVAS = re.compile(
    r"(?P<who>.*?)(?P<late>_LATE|_late)?_(?P<id>\d+)_(?:(?P<version>[1-9]\d*)_(?P<file>.+)|(?:text|link)\.html)"
)


@dataclass
class Parcel:
    """What one sender handed in. `who` and `lms_id` are from the file names, and `entries` have their own names again.

    `version` grows with each resubmission: Canvas's file id, or Blackboard's time. `receipt` is Blackboard's note.
    `attachments` gives Canvas's file id for each ending. `keys` and `time` are what Gradescope knows.
    """

    layout: Layout
    who: str
    lms_id: str = ""
    version: str = ""
    late: bool = False
    entries: list[Entry] = field(default_factory=list)
    receipt: Entry | None = None
    label: str = ""
    attachments: dict[str, str] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)
    time: str = ""

    @property
    def is_anonymous(self) -> bool:
        return self.layout != "gradescope" and bool(re.match(r"anon_[A-Za-z0-9]{5}_\d+_", self.label))


def sort_into_parcels(
    entries: list[Entry], lesson: str, directory: Directory, notebooks: Sequence[str] = ()
) -> list[Parcel]:
    """Blackboard has a parcel for each attempt. A plain file may be named after the lesson or its `notebooks`."""
    parcels: dict[tuple[str, ...], Parcel] = {}
    for entry in sorted(_unwrapped(entries, lesson, directory), key=_newest_first):
        found, name = _recognise(entry, [lesson, *notebooks], directory)
        attempt = found.version if found.layout == "blackboard" else ""
        parcel = parcels.setdefault((found.layout, found.who, found.lms_id, attempt), found)
        parcel.late |= found.late
        if found.layout == "canvas" and found.version:
            parcel.attachments.setdefault(posixpath.splitext(entry.parts[0])[1].lower(), found.version)
        if found.layout == "blackboard" and not name:
            parcel.receipt = entry
        else:
            parcel.entries.append(replace(entry, parts=name or (entry.parts[0].rpartition("_")[2],)))
    return sorted(parcels.values(), key=lambda parcel: parcel.label)


def _newest_first(entry: Entry) -> int:
    match = _CANVAS.fullmatch(entry.parts[0])
    return -int(match["version"] or 0) if match else 0


def _recognise(entry: Entry, titles: list[str], directory: Directory) -> tuple[Parcel, tuple[str, ...]]:
    """The sender, and the file's path among that sender's files. `titles` are the lesson's name and its notebooks'."""
    top, rest = entry.parts[0], entry.parts[1:]
    who = top if rest else re.sub(r"( ?\(\d+\))?\.\w+$", "", top)
    for title in sorted(titles, key=len, reverse=True):
        who = who if directory.with_key(who) else who.replace(title, "").strip(" _-")
    if match := _MOODLE.fullmatch(top):
        parcel, name = Parcel("moodle", match["who"], match["id"]), match["file"]
    elif match := _BLACKBOARD.fullmatch(top):
        parcel, name = Parcel("blackboard", match["who"], version=match["version"]), match["file"]
    # In student_7_10_memory.ipynb, 7 is no user and 10 no file.
    elif (match := _CANVAS.fullmatch(top)) and not (
        directory.with_key(who) or match["version"] and top.startswith(tuple(titles), match.start("version"))
    ):
        parcel = Parcel("canvas", match["who"], match["id"], match["version"] or "", bool(match["late"]))
        name = re.sub(r"-\d+(?=\.\w+$)", "", match["file"] or "")  # Canvas numbers a name that it has seen before.
    else:
        parcel, name = Parcel("plain", who), ""
        rest = rest[1:] if len(rest) > 1 and rest[0] == titles[0] else rest or (top,)
    parcel.label = top
    return parcel, (name, *rest) if name else rest


def _unwrapped(entries: list[Entry], lesson: str, directory: Directory) -> list[Entry]:
    """Without the folders around everything, such as the one that unzipping and zipping again adds."""
    while True:
        folders = defaultdict(list)
        for entry in entries:
            if len(entry.parts) > 1 or entry.path.lower().endswith((".ipynb", ".zip")):
                folders[entry.parts[0]].append(entry)
        if len(folders) != 1:
            return entries
        [(top, [first, *_])] = folders.items()
        sender = _recognise(first, [lesson], directory)[0]
        is_sender = sender.layout != "plain" or directory.with_key(sender.who) or directory.with_name(sender.who)
        if is_sender or any(len(entry.parts) == 1 for entry in folders[top]) or first.parts[1] == f"{lesson}.ipynb":
            return entries
        entries = [replace(entry, parts=entry.parts[1:]) if entry.parts[0] == top else entry for entry in entries]

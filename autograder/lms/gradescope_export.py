"""Reads Gradescope's export of submissions: a folder for each, and one file that says whose they are."""

from dataclasses import replace
from typing import Any

import yaml

from autograder.errors import UserError
from autograder.lms.archive import Entry
from autograder.lms.layouts import Parcel

_METADATA = "submission_metadata.yml"


def gradescope_parcels(entries: list[Entry]) -> list[Parcel] | None:
    """One for each member of a group. None if this is no such export."""
    index = min((one for one in entries if one.parts[-1] == _METADATA), key=lambda one: len(one.parts), default=None)
    folders: dict[str, list[Entry]] = {}
    depth = len(index.parts) - 1 if index else 0
    for entry in entries:
        if index and entry.parts[:depth] == index.parts[:depth] and len(entry.parts) > depth + 1:
            folders.setdefault(entry.parts[depth], []).append(replace(entry, parts=entry.parts[depth + 1 :]))
    # A student may hand in a file of that name through another LMS.
    if index is None or len(index.parts) > 2 or not any(name.startswith("submission_") for name in folders):
        return None
    try:
        # This loader builds only text, lists and dictionaries, whatever Ruby has tagged.
        listed = yaml.load(index.read(), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        return [
            parcel for name, files in sorted(folders.items()) for parcel in _parcels(name, files, listed.get(name, {}))
        ]
    except (yaml.YAMLError, AttributeError, TypeError):
        raise UserError(f"{_METADATA} is damaged. Export the submissions from Gradescope again.") from None


def _parcels(name: str, files: list[Entry], about: dict[str, Any]) -> list[Parcel]:
    number = name.removeprefix("submission_")
    return [
        Parcel(
            "gradescope",
            str(person.get(":name", "")),
            version=number if number.isdigit() else "",
            entries=files,
            label=f"{name} ({person.get(':email') or person.get(':name') or 'no submitter'})",
            keys=[str(person[key]) for key in (":email", ":sid") if person.get(key)],
            time=str(about.get(":created_at", "")),
        )
        for person in about.get(":submitters") or [{}]
    ]

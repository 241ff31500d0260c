"""Decides which student sent each parcel. Where two could have, nobody is chosen."""

import re
from collections import Counter, defaultdict
from contextlib import suppress

from autograder.errors import UserError
from autograder.lms.layouts import Parcel
from autograder.lms.people import Directory, letters
from autograder.lms.worksheet import Worksheet

_FIXES = {
    "canvas": "Give `gradschool roster` Canvas's gradebook export.",
    "moodle": "Check the roster, and give Moodle's grading worksheet with --worksheet.",
    "blackboard": "Give `gradschool roster` a list with this user name.",
    "gradescope": "Give `gradschool roster` a list with this email or student id.",
    "plain": "Name it after the student's id, or add the student to the roster.",
}


def match_senders(
    parcels: list[Parcel], directory: Directory, sheet: Worksheet
) -> tuple[dict[str, list[Parcel]], list[str]]:
    """The parcels by student, and a sentence for each of the others."""
    participants = {parcel.lms_id for parcel in parcels if parcel.layout == "moodle"}
    if participants and sheet.participants and participants.isdisjoint(sheet.participants):
        raise UserError("The worksheet is of another assignment than the zip. Download both from the same one.")
    titles = _blackboard_titles(parcels, directory)
    matched: dict[str, list[Parcel]] = defaultdict(list)
    unmatched = []
    for parcel in parcels:
        if why := _refusal(parcel, directory, sheet):
            unmatched.append(f"{parcel.label}: {why}")
            continue
        students = _candidates(parcel, directory, sheet, titles)
        if len(students) == 1:
            matched[students.pop()].append(parcel)
        else:
            cause = f"it could be from {' or '.join(sorted(students))}" if students else "nobody on the roster fits"
            unmatched.append(f"{parcel.label}: {cause}. {_FIXES[parcel.layout]}")
    for student, found in list(matched.items()):
        if len({(parcel.layout, parcel.lms_id) for parcel in found}) > 1:
            del matched[student]
            unmatched += [f"{one.label}: another sender also fits {student}. {_FIXES[one.layout]}" for one in found]
    return dict(matched), unmatched


def _refusal(parcel: Parcel, directory: Directory, sheet: Worksheet) -> str:
    if parcel.is_anonymous and not directory.with_key(parcel.who):
        return "Anonymous grading is on, so the file does not say whose it is. Turn it off, and download again."
    known = sheet.participants.get(parcel.lms_id) if parcel.layout == "moodle" else None
    if known and known.students:
        # A group has an id too, from another series. Only the name tells its folder from a participant's.
        names = [*known.names, *(directory.students[student].name for student in known.students)]
        words, who = ([letters(word) for word in name.split()] for name in names), letters(parcel.who)
        if who and not any(name and all(word in who for word in name) for name in words):
            return (
                f"the worksheet's participant {parcel.lms_id} has another name, so this may be a group's folder. "
                "Copy the work into a folder for each member, named after their id."
            )
    return ""


def _candidates(parcel: Parcel, directory: Directory, sheet: Worksheet, titles: list[str]) -> set[str]:
    named = directory.with_name(parcel.who)
    if parcel.layout == "canvas":
        named = {student for student in named if not directory.students[student].lms_id}
        return directory.with_lms_id(parcel.lms_id) or named & directory.with_key(parcel.lms_id) or named
    if parcel.layout == "moodle":
        return set(sheet.participants[parcel.lms_id].students if parcel.lms_id in sheet.participants else named)
    if parcel.layout == "gradescope":
        unknown = {student for student in named if not directory.students[student].email}
        return set().union(*map(directory.with_key, parcel.keys)) or unknown
    if parcel.layout == "plain":
        return directory.with_key(parcel.who) or named
    if user := _user_in_receipt(parcel):
        return directory.with_key(user)
    users = [parcel.who.removeprefix(title) for title in titles if parcel.who.startswith(title)]
    return set().union(*(directory.with_key(user) for user in users))


def _user_in_receipt(parcel: Parcel) -> str:
    """A receipt starts with "Name: Ann Lee (ann_lee)"."""
    if parcel.receipt and parcel.receipt.size < 2**20:
        with suppress(UserError):
            user = re.match(r".*\(([^()]+)\)\s*$", parcel.receipt.read().decode(errors="replace").partition("\n")[0])
            if user and parcel.who.endswith(f"_{user[1]}"):
                return user[1]
    return ""


def _blackboard_titles(parcels: list[Parcel], directory: Directory) -> list[str]:
    """Both the assignment's title and a user name may hold "_". The title is the start that leaves most user names."""
    votes = Counter(
        who[: gap.end()]
        for who in {parcel.who for parcel in parcels if parcel.layout == "blackboard"}
        for gap in re.finditer("_", who)
        if directory.with_key(who[gap.end() :])
    )
    return [title for title, count in votes.items() if count == max(votes.values())]

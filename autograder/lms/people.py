"""Students, and the names and ids by which other systems know them."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Student:
    """`number` is the institution's id. `lms_id` is Canvas's user id."""

    id: str
    first_name: str = ""
    last_name: str = ""
    email: str = ""
    username: str = ""
    number: str = ""
    lms_id: str = ""

    @property
    def name(self) -> str:
        return f"{self.first_name} {self.last_name}".strip() or self.id

    @property
    def keys(self) -> set[str]:
        return {key.casefold() for key in (self.id, self.email, self.username, self.number) if key}


def letters(name: str) -> str:
    """What is left of a name in a file name, whichever system wrote it."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return "".join(character for character in name if unicodedata.category(character)[0] in "LMN")


class Directory:
    """Each look-up gives every student that fits, so that the caller never has to guess between two."""

    def __init__(self, students: Iterable[Student]) -> None:
        self.students = {student.id: student for student in students}
        self._index: dict[tuple[str, str], set[str]] = defaultdict(set)
        for one in self.students.values():
            names = (letters(one.first_name + one.last_name), letters(one.last_name + one.first_name))
            for kind, values in (("key", one.keys), ("name", names), ("lms", [one.lms_id])):
                for value in filter(None, values):
                    self._index[kind, value].add(one.id)

    def with_key(self, key: str) -> set[str]:
        return set(self._index["key", unicodedata.normalize("NFC", key).casefold()])

    def with_name(self, name: str) -> set[str]:
        return set(self._index["name", letters(name)])

    def with_lms_id(self, lms_id: str) -> set[str]:
        return set(self._index["lms", lms_id])

"""Lists the files in a zip or a folder, within limits. It writes nothing."""

import io
import os
import re
import stat
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from autograder.errors import UserError
from autograder.files import valid_text

MAX_MEGABYTES, MAX_FILES = 4096, 100_000
MAX_STUDENT_MEGABYTES, MAX_STUDENT_FILES = 256, 2000
_MAX_NESTING = 3
_IN_AN_ENVIRONMENT = "pyvenv.cfg"
_CLUTTER = re.compile(r"\.(?!\.$).*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini|site-packages|node_modules", re.DOTALL)


@dataclass(frozen=True)
class Entry:
    """`read` raises UserError if the file is damaged or is not safe to unpack."""

    parts: tuple[str, ...]
    size: int
    read: Callable[[], bytes]

    @property
    def path(self) -> str:
        return "/".join(self.parts)


@contextmanager
def open_archive(path: Path) -> Iterator[list[Entry]]:
    if path.is_dir():
        yield _within_limits(path, list(_in_folder(path, ())))
        return
    if not path.is_file():
        raise UserError(f"{path} does not exist. Name the zip from your LMS, or a folder.")
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise UserError(f"{path.name} is not a zip, or is cut short. Download it again, or name a folder.") from None
    with archive:
        yield _within_limits(path, _in_zip(archive))


def _within_limits(path: Path, entries: list[Entry]) -> list[Entry]:
    if len(entries) > MAX_FILES or sum(entry.size for entry in entries) > MAX_MEGABYTES * 2**20:
        raise UserError(
            f"{path.name} is over the limit of {MAX_MEGABYTES} MB unpacked or {MAX_FILES} files, and nothing was "
            "collected. Download the class in parts, and collect each."
        )
    return entries


def _in_folder(folder: Path, parts: tuple[str, ...]) -> Iterator[Entry]:
    for path in sorted(folder.iterdir()):
        here = (*parts, valid_text(path.name))
        if _CLUTTER.fullmatch(path.name) or os.path.exists(path / _IN_AN_ENVIRONMENT):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _in_folder(path, here)
        else:
            yield Entry(here, path.lstat().st_size, partial(_read_file, path))


def _read_file(path: Path) -> bytes:
    if path.is_symlink() or not path.is_file():
        raise UserError("it is a link, not a file")
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"it cannot be read ({error.strerror})") from None


def _in_zip(archive: zipfile.ZipFile) -> list[Entry]:
    entries = []
    for info in archive.infolist():
        name = info.filename.replace("\\", "/")
        if not info.flag_bits & 0x800:
            with suppress(UnicodeError):  # Many programs write UTF-8 names and do not say so.
                name = name.encode("cp437").decode()
        parts = tuple(part for part in name.split("/") if part not in ("", "."))
        if parts and not name.endswith("/") and not any(map(_CLUTTER.fullmatch, parts)):
            entries.append(Entry(parts, info.file_size, partial(_read_member, archive, info)))
    environments = tuple(
        entry.path.removesuffix(_IN_AN_ENVIRONMENT)
        for entry in entries
        if entry.parts[1:][-1:] == (_IN_AN_ENVIRONMENT,)
    )
    return [entry for entry in entries if entry.path.endswith(".ipynb") or not entry.path.startswith(environments)]


def _read_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    if stat.S_ISLNK(info.external_attr >> 16):
        raise UserError("it is a link, not a file")
    if info.flag_bits & 1:
        raise UserError("it needs a password")
    # zipfile cannot limit what the other methods unpack.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UserError("it is packed in an unusual way")
    try:
        with archive.open(info) as file:
            return file.read(info.file_size + 1)
    except Exception as error:  # zipfile has no one class for a damaged member.
        raise UserError(f"it is damaged ({error})") from None


def unpack(entries: list[Entry]) -> tuple[list[tuple[tuple[str, ...], bytes]], list[str]]:
    """One student's files, with each inner zip as a folder, and a sentence for each file that was left out."""
    files, problems = [], []
    room, count = MAX_STUDENT_MEGABYTES * 2**20, 0
    waiting = _by_need([(entry, 0) for entry in entries])
    while waiting and count < MAX_STUDENT_FILES:
        (entry, depth), count = waiting.pop(0), count + 1
        try:
            if ".." in entry.parts:
                raise UserError("its path leads out of the folder")
            if entry.size > room:
                raise UserError(f"it is over the limit of {MAX_STUDENT_MEGABYTES} MB for one student")
            room -= entry.size
            content = entry.read()
            inner = _inner(entry, content, depth) if entry.path.lower().endswith(".zip") else []
            waiting = _by_need(waiting + [(one, depth + 1) for one in inner]) if inner else waiting
            # A zip of data is kept as well, because a notebook may unpack it.
            if not any(one.path.lower().endswith((".ipynb", ".zip")) for one in inner):
                files.append((entry.parts, content))
        except UserError as error:
            problems.append(f"{entry.path[:200]} was left out: {error}.")
    if waiting:
        problems.append(f"{len(waiting)} files were left out: the limit for one student is {MAX_STUDENT_FILES}.")
    return files, problems


def _by_need(waiting: list[tuple[Entry, int]]) -> list[tuple[Entry, int]]:
    """So that data cannot use up the room of notebooks and code."""
    endings = (".ipynb", ".zip", ".py")
    return sorted(waiting, key=lambda item: [not item[0].path.lower().endswith(ending) for ending in endings])


def _inner(entry: Entry, content: bytes, depth: int) -> list[Entry]:
    if depth >= _MAX_NESTING:
        raise UserError(f"it is inside {depth} other zips")
    try:
        members = _in_zip(zipfile.ZipFile(io.BytesIO(content)))
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise UserError("it is a damaged zip") from None
    if len(members) > MAX_FILES:
        raise UserError(f"it holds over {MAX_FILES} files")
    folder = (*entry.parts[:-1], entry.parts[-1][:-4].strip(". ") or "zip")
    return [replace(member, parts=folder + member.parts) for member in members]

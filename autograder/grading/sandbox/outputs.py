"""Collects what a cell prints and displays, within limits."""

import base64
import io
import re
import sys
import traceback
from collections.abc import Mapping
from typing import Any, Literal

from autograder.files import valid_text
from autograder.grading.job import Output

MAX_CELL_BYTES, _MAX_NOTEBOOK_BYTES, _MAX_OUTPUTS = 2**24, 2**25, 500
KEPT_TYPES = ("image/png", "image/jpeg", "image/gif", "image/svg+xml", "text/html", "text/markdown", "text/latex")
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


class Outputs:
    """`complaint` is what code in one of the files `testers` has written to stderr. nbgrader fails a test for that."""

    def __init__(self) -> None:
        self._notebook_room = _MAX_NOTEBOOK_BYTES
        self.testers: set[str] = set()
        self.streams = _Stream(self, "stdout"), _Stream(self, "stderr")
        self.begin(0)

    def begin(self, characters: int) -> None:
        self._characters, self.complaint = characters, ""
        self._kept: list[Output] = []
        self._used = self._rich = 0
        self._is_cut = False

    def clear(self) -> None:
        complaint = self.complaint
        self._notebook_room += self._rich
        self.begin(self._characters)
        self.complaint = complaint

    def write(self, kind: Literal["stdout", "stderr"], text: str) -> None:
        if not (self._kept and self._kept[-1].kind == kind) and not self._add(Output(kind, {"text/plain": ""})):
            return
        data = self._kept[-1].data
        before = data["text/plain"]
        room = self._characters - self._used + len(before)
        # A progress bar draws its line again and again.
        after = re.sub(r"(?m)^.*\r(?=.)", "", before + text[: room + 1]) if "\r" in before[-1:] + text[:room] else None
        after = before + text[: room + 1] if after is None else after
        self._is_cut |= len(after) > room
        data["text/plain"] = after[:room]
        self._used += len(data["text/plain"]) - len(before)

    def display(self, bundle: Mapping[str, Any]) -> None:
        data = {"text/plain": str(bundle.get("text/plain", ""))[: self._characters]}
        for kind in KEPT_TYPES:
            if isinstance(content := bundle.get(kind), bytes | str):
                data[kind] = base64.b64encode(content).decode() if isinstance(content, bytes) else content
                break
        size = sum(map(len, data.values()))
        if size > min(self._notebook_room, MAX_CELL_BYTES // 4 - self._rich):
            self._is_cut = True
        elif self._add(Output("display", data)):
            self._rich += size
            self._notebook_room -= size

    def error(self, words: str) -> None:
        self._add(Output("error", {"text/plain": words}))

    def _add(self, output: Output) -> bool:
        self._is_cut |= len(self._kept) >= _MAX_OUTPUTS
        if len(self._kept) < _MAX_OUTPUTS:
            self._kept.append(output)
        return self._kept[-1] is output

    def end(self) -> tuple[Output, ...]:
        cut = [Output("stdout", {"text/plain": "\n[the rest is cut]"})] if self._is_cut else []
        return tuple(
            Output(one.kind, {kind: valid_text(_COLOUR.sub("", text)) for kind, text in one.data.items()})
            for one in self._kept + cut
            if any(one.data.values())
        )


class _Stream(io.TextIOBase):
    """The same one serves every cell, because logging handlers and progress bars hold on to it."""

    encoding = "utf-8"

    def __init__(self, outputs: Outputs, kind: Literal["stdout", "stderr"]) -> None:
        self._outputs, self._kind = outputs, kind

    def write(self, text: str) -> int:
        outputs = self._outputs
        if self._kind == "stderr" and outputs.testers and len(outputs.complaint) < 500:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            writer = next(
                (one for one in frames if one.f_globals.get("__name__") not in ("logging", "traceback")), None
            )
            outputs.complaint += text[:500] if writer and writer.f_code.co_filename in outputs.testers else ""
        outputs.write(self._kind, text)
        return len(text)

    def fileno(self) -> int:
        return 1 if self._kind == "stdout" else 2

    def close(self) -> None:
        """Later cells need it."""

"""A checkpoint file, watched for moments at which a killed process would lose it.

A check can kill an answer only inside `torch.save`. Other dangerous moments show in what happens to the file.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from autograder.checking import Mistake, expect

OVERWRITTEN_IN_PLACE = Mistake(
    "overwritten-in-place",
    "A crash during the save can destroy the previous checkpoint.",
    "Writing to `path`, or copying onto it, first empties the file. Write to another name in the same folder, then "
    "rename that file to `path`.",
)
REMOVED_FIRST = Mistake(
    "removed-first",
    "For a moment there is no checkpoint at `path`.",
    "A process that is killed at that moment starts again from nothing. `Path.replace` puts the new file over the old "
    "one in a single step, so do not delete or move the old one first.",
)
OTHER_DISK = Mistake(
    "written-on-another-disk",
    "You write the new checkpoint outside the folder of `path`.",
    "That place can be on another disk. A rename then fails, and `shutil.move` copies instead, which a crash can "
    "interrupt. Write the new file beside `path`.",
)


class Checkpoint:
    def __init__(self, folder: Path, name: str, contents: bytes | None) -> None:
        self.path = folder / "run" / name
        self.path.parent.mkdir()
        if contents is not None:
            self.path.write_bytes(contents)
        self.remembered = contents
        self._link = folder / "second name"
        self._overwritten = self._went_missing = self._came_from_outside = False

    def read(self) -> bytes | None:
        return self.path.read_bytes() if self.path.is_file() else None

    def remember(self) -> None:
        """Gives the file a second name. Writing into the file shows under that name too; replacing it does not."""
        self._look_at_link()
        self.remembered = self.read()
        with suppress(OSError):  # There may be no file yet, and some file systems have no hard links.
            os.link(self.path.resolve(), self._link)

    def _look_at_link(self) -> None:
        if self._link.exists():
            self._overwritten |= self._link.read_bytes() != self.remembered
            self._link.unlink()

    def _is_inside(self, name: Any) -> bool:
        return Path(os.fsdecode(name)).parent.resolve().is_relative_to(self.path.parent.resolve())

    @contextmanager
    def watched(self) -> Iterator[None]:
        def watch(function: Callable[..., None]) -> Callable[..., None]:
            def call(*args: Any, **kwargs: Any) -> None:
                function(*args, **kwargs)
                self._went_missing |= self.remembered is not None and not self.path.exists()
                if len(args) == 2 and not any(kwargs.values()):
                    self._came_from_outside |= not self._is_inside(args[0]) and self._is_inside(args[1])

            return call

        originals = {name: getattr(os, name) for name in ("remove", "unlink", "rename", "replace")}
        try:
            vars(os).update({name: watch(function) for name, function in originals.items()})
            yield
        finally:
            vars(os).update(originals)

    def expect_never_at_risk(self) -> None:
        self._look_at_link()
        expect(
            not self._overwritten, "A save wrote into the file that held the checkpoint before.", OVERWRITTEN_IN_PLACE
        )
        expect(not self._went_missing, "A save took the old file away before the new one was there.", REMOVED_FIRST)
        expect(not self._came_from_outside, "A save moved a file in from another folder.", OTHER_DISK)

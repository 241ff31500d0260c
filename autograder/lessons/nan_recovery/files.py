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


class Checkpoint:
    def __init__(self, folder: Path, contents: bytes | None) -> None:
        self.path = folder / "run" / "checkpoint.pt"
        self.path.parent.mkdir()
        if contents is not None:
            self.path.write_bytes(contents)
        self._folder = folder
        self._links: dict[Path, bytes] = {}
        self._existed = self._went_missing = False

    def read(self) -> bytes | None:
        return self.path.read_bytes() if self.path.is_file() else None

    def remember(self) -> None:
        """Gives the file a second name. Writing into the file shows under that name too; replacing it does not."""
        if (contents := self.read()) is not None:
            self._existed = True
            link = self._folder / str(len(self._links))
            with suppress(OSError):  # Some file systems have no hard links.
                os.link(self.path, link)
                self._links[link] = contents

    @contextmanager
    def watched(self) -> Iterator[None]:
        def watch(function: Callable[..., None]) -> Callable[..., None]:
            def call(*args: Any, **kwargs: Any) -> None:
                function(*args, **kwargs)
                self._went_missing |= self._existed and not self.path.exists()

            return call

        originals = {name: getattr(os, name) for name in ("remove", "unlink", "rename", "replace")}
        try:
            vars(os).update({name: watch(function) for name, function in originals.items()})
            yield
        finally:
            vars(os).update(originals)

    def expect_never_at_risk(self) -> None:
        kept = all(link.read_bytes() == contents for link, contents in self._links.items())
        expect(kept, "A save wrote into the file that held the checkpoint before.", OVERWRITTEN_IN_PLACE)
        expect(not self._went_missing, "A save took the old file away before the new one was there.", REMOVED_FIRST)

"""The folder in which a submission runs."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from autograder.grading.job import Files, Settings


@dataclass(frozen=True)
class Scratch:
    root: Path
    settings: Settings

    @property
    def work(self) -> Path:
        """As deep as nbgrader's own, so that a path such as ../../../data can be given the same meaning."""
        return self.root / "course" / "autograded" / "student" / self.settings.lesson

    @property
    def home(self) -> Path:
        return self.root / "home"

    @property
    def temporary(self) -> Path:
        return self.root / "tmp"

    def fill(self, files: Files) -> None:
        for folder in (self.work, self.home, self.temporary):
            folder.mkdir(parents=True)
        for name, content in files.items():
            path = self.work / name
            (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                shutil.copyfile(content, path)
            elif content is not None:
                path.write_bytes(content)
            path.chmod(0o755)  # Isolation ignores `chmod +x`.
        for name, target in sorted(self.settings.data.items()):
            link = Path(os.path.normpath(self.home / name[2:] if name.startswith("~/") else self.work / name))
            # Nothing may be written through an earlier link.
            if link.is_relative_to(self.root) and link.parent.resolve() == link.parent and not os.path.lexists(link):
                with suppress(NotADirectoryError, FileExistsError):  # A student's file is in the way.
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(target)

    def continue_from(self, earlier: "Scratch") -> None:
        """An assignment's next notebook finds the files that the one before it left."""

        def not_copied(folder: str, names: list[str]) -> list[str]:
            paths = (Path(folder, name) for name in names)
            is_odd = lambda path: not (path.is_symlink() or os.access(path, os.R_OK) and not path.is_fifo())  # noqa: E731
            return [path.name for path in paths if path == earlier.temporary or is_odd(path) or path.is_socket()]

        shutil.copytree(earlier.root, self.root, symlinks=True, ignore=not_copied, dirs_exist_ok=True)
        self.temporary.mkdir()

"""What it takes to write a file safely."""

import os
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one. There must be one writer: in a course, the holder of its lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    os.replace(partial, path)


def valid_text(text: str) -> str:
    """Replaces lone surrogates, which JSON and file names allow but no UTF-8 file can hold."""
    return text.encode("utf-8", "replace").decode()

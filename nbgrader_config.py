"""Lets nbgrader's own commands work in this checkout. To teach a class, use `gradschool init`."""

from pathlib import Path

from autograder.authoring.config import configure

c = get_config()  # noqa: F821
configure(c, root=Path(__file__).parent)

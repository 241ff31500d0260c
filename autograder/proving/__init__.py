"""The checks' own tests. Needs no Jupyter package, so it also runs on a bare GPU host."""

from autograder.proving.answers import Answers

__all__ = ["Answers"]

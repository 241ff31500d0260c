"""Gradescope's autograder: `bundle` writes it, and `run` is what it runs there."""

# IPython runs this file when a kernel starts. pyproject.toml installs it in the environment's etc/ipython/startup.
# After a restart no cell has imported us, and that is just when a learner needs a NameError explained.
# In a folder with no lesson it imports nothing of ours.


def _gradschool() -> None:
    import contextlib
    import importlib
    import pathlib

    with contextlib.suppress(OSError, ImportError):
        if any(b'"gradschool"' in path.read_bytes() for path in pathlib.Path().glob("[0-9][0-9]_*.ipynb")):
            importlib.import_module("autograder")


_gradschool()
del _gradschool

"""Errors that are meant for people to read."""


class UserError(Exception):
    """A problem that the user can fix. Its message names the cause and the fix."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of a traceback through our code.
        return str(self).splitlines()


class TensorFlowMissing(UserError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "This lesson needs TensorFlow and Keras 3, which are not installed. The other lessons work without them.\n"
            'To install them, run: python -m pip install "tensorflow>=2.19" "keras>=3.8"\n'
            "In a notebook, restart the kernel afterwards."
        )

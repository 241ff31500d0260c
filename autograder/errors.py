"""The one error that is meant for people to read."""


class UserError(Exception):
    """A problem that the user can fix. Its message names the cause and the fix."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of a traceback through our code.
        return str(self).splitlines()

"""Errors that are shown to the user without a traceback."""


class PreemptError(Exception):
    """A problem that the user can fix. The message names the cause and the next step."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback.
        return [str(self)]


class DamagedFileError(PreemptError, ValueError):
    """A stored file does not hold what it should."""


class NewerFormatError(PreemptError):
    """A file comes from a later release. It is left as it is."""

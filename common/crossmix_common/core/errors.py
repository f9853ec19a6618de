"""Errors that are shown to users without a traceback."""


class CrossmixError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""


class RunStoppedError(CrossmixError):
    """A run was asked to stop, and did."""

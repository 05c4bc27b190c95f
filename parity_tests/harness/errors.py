"""The one error that users see without a traceback."""


class CouldNotRun(Exception):
    """There is no verdict. The message names the cause and the fix; the exit status is 2."""

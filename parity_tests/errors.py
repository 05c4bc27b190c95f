"""These are the exit statuses, and the one error that users see without a traceback."""

PARITY, DIVERGENCE, COULD_NOT_RUN = 0, 1, 2


class CouldNotRun(Exception):
    """There is no verdict. The message names the cause and the fix; the exit status is 2."""

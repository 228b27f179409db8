"""The failures that are reported as one message, without a traceback."""


class UserError(Exception):
    """A mistake in a command, a setting or a file. The program exits with status 2.

    The message says what was found, where, and what to do next.
    """


class JobError(Exception):
    """A job that was set up correctly could not go on. The program exits with status 1."""


class RankLostError(JobError):
    """A rank died, hung or could not be reached. A restart may cure it."""


def first_line(error: BaseException) -> str:
    """Shorten a library's error to one line for the log."""
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]

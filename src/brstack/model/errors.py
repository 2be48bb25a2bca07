"""The errors that brstack raises. Each message is one line that names the cause."""

import warnings


class BrstackError(Exception):
    """The root of every error that brstack raises on purpose."""

    exit_status = 1


class UsageError(BrstackError):
    """The request itself is wrong, on any machine."""

    exit_status = 2


class UnsupportedError(BrstackError):
    """This machine or engine cannot honour the request."""


class FormatError(BrstackError):
    """An input is not what it should be."""


class LimitError(BrstackError):
    """An input is past one of the limits in docs/limits.md. Unlike damage, this ends the work."""


class CommandError(BrstackError):
    """The command to record could not be started. The status is the one a shell gives."""

    def __init__(self, message: str, exit_status: int = 127) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class BrstackWarning(UserWarning):
    """Something that the user should know about a result, issued through `warnings`."""


def warn(message: str) -> None:
    warnings.warn(message, BrstackWarning, stacklevel=2)

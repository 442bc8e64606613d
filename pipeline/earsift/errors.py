"""Exceptions that a user can act on. Each message is one line that names the cause, with secrets redacted."""

from earsift.redaction import redact

_MAX_DESCRIPTION_LENGTH = 300


class EarsiftError(Exception):
    """Base class of earsift's exceptions: the requested work was not completed.

    The command line exits with status 1.

    Parameters
    ----------
    message : str
        The cause. Credentials in any URL are redacted.

    Examples
    --------
    >>> import earsift
    >>> str(earsift.EarsiftError("cannot read https://example.org/a.mp3"))
    'cannot read https://example.org/a.mp3'
    """

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class UsageError(EarsiftError, ValueError):
    """An argument, or a file that an argument names, is invalid.

    The command line exits with status 2.

    Parameters
    ----------
    message : str
        The cause. Credentials in any URL are redacted.

    Examples
    --------
    >>> import earsift
    >>> try:
    ...     earsift.load_model("missing.model")
    ... except ValueError as error:
    ...     print(isinstance(error, earsift.UsageError))
    True
    """


class UnreadableInputError(UsageError):
    """An input does not exist or is not accessible, for example because it was renamed."""


class TransientError(EarsiftError):
    """A server, a disk or the cluster failed, and the same call may succeed if it is retried."""

    def __init__(self, cause: str, url: str | None = None) -> None:
        super().__init__(f"{url}: {cause}" if url else cause)
        self.strerror = redact(cause)


class CorruptFileError(EarsiftError):
    """A file that earsift wrote has since been truncated or corrupted."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.url = url

    def __str__(self) -> str:
        return f"{redact(self.url)} is damaged"


def describe_error(error: BaseException) -> str:
    """Return a redacted one-line description of `error`."""
    message = getattr(error, "strerror", None) or str(error)
    if isinstance(error, FileNotFoundError) and not error.strerror:
        message = "No such file"  # fsspec's message is only the path
    line = redact(" ".join(str(message).split()))
    escaped_line = line.encode(errors="backslashreplace").decode()  # file names may contain lone surrogates
    return escaped_line[:_MAX_DESCRIPTION_LENGTH] or type(error).__name__

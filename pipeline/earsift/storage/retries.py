"""Retries of requests that fail with transient errors."""

import errno
import time
from collections.abc import Callable

from earsift.errors import EarsiftError, TransientError, describe_error
from earsift.redaction import redact
from earsift.storage.streams import CorruptDataError

RETRY_DELAYS_S = (0.2, 0.8, 2.4)  # the backoff before each retry
_PERMANENT_ERRNO_BY_TYPE = {
    FileNotFoundError: errno.ENOENT,
    PermissionError: errno.EACCES,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    ImportError: errno.EINVAL,
    NotImplementedError: errno.EINVAL,
    ValueError: errno.EINVAL,
}
_PERMANENT_ERRNOS = (errno.EINVAL, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO, errno.ENOSPC, errno.EROFS)


def call_with_retries[T](url: str, request: Callable[[], T]) -> T:
    """Return the result of `request()`, which accesses `url`, retrying transient errors with backoff.

    A library's exception is converted to OSError if it is permanent, and to TransientError after the last
    retry. It is not chained, because it may contain a signed URL.
    """
    delays_s = iter(RETRY_DELAYS_S)
    while True:
        try:
            return request()
        except CorruptDataError, EarsiftError:
            raise
        except Exception as error:
            if error_code := _get_permanent_errno(error):
                raise OSError(error_code, describe_error(error), redact(url)) from None
            delay_s = next(delays_s, None)
            if delay_s is None:
                raise TransientError(describe_error(error), url) from None
        time.sleep(delay_s)


def _get_permanent_errno(error: Exception) -> int | None:
    """Return the errno for `error` if it is permanent, or None if it is retryable."""
    error_code = getattr(error, "errno", None)
    if error_code in _PERMANENT_ERRNOS:
        return error_code
    if type(error).__name__ == "NoCredentialsError":  # from botocore, an optional dependency
        return errno.EACCES
    for error_type, error_code in _PERMANENT_ERRNO_BY_TYPE.items():
        if isinstance(error, error_type):
            return error_code
    return None

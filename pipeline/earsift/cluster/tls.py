"""A workaround for CPython's gh-148594, loaded with `dask scheduler --preload earsift.cluster.tls`.

Python leaves the error of a failed write in OpenSSL's error queue, and raises it from the thread's next read
on any socket. A worker that disconnects could therefore break the scheduler's connection to its client.
"""

import ssl
from contextlib import suppress
from functools import cache

from tornado.iostream import SSLIOStream


@cache
def clear_errors_on_close() -> None:
    """Patch Tornado, once per process, to clear OpenSSL's error queue whenever a TLS stream closes."""
    original_close = SSLIOStream.close_fd
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def close_and_clear(stream: SSLIOStream) -> None:
        original_close(stream)
        with suppress(ssl.SSLError):
            context.set_ciphers("none")  # Python clears the queue when this call fails

    SSLIOStream.close_fd = close_and_clear  # type: ignore[method-assign, assignment]


def dask_setup(_: object) -> None:
    """Apply the patch. Dask calls this hook for a preloaded module."""
    clear_errors_on_close()

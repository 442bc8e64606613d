"""Per-host limits on HTTP requests: a connection limit, Retry-After, and a circuit breaker."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache

from earsift.errors import TransientError, describe_error
from earsift.storage.uris import is_web

MAX_CONNECTIONS_PER_HOST = 4  # per process
MAX_RETRY_WAIT_S = 120.0  # if Retry-After is longer, the host's files fail and are retried by the next run
MIN_FAILURE_DURATION_S = 0.9  # a host must fail for this long to be considered down
# A host that is down is skipped for this multiple of the failed request's duration, which bounds the
# fraction of time that is spent on timeouts.
COOLDOWN_FACTOR = 10
_FAILURE_EXPIRY_S = 60.0  # after this long without a failure, the failure state is reset
_MAX_RETRY_AFTER_S = 3600


class Host:
    """The request limits and failure state of one origin, shared by the threads of a process."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._connection_slots = threading.Semaphore(MAX_CONNECTIONS_PER_HOST)
        # All times are from time.monotonic().
        self._paused_until = 0.0
        self._cooldown_until = 0.0
        self._first_failure_time = 0.0
        self._last_failure_time = 0.0
        self._failed_urls: set[str] = set()  # since the last response
        self._last_error = ""

    @contextmanager
    def acquire_connection(self) -> Iterator[None]:
        """Hold a connection slot for one request and its body, after waiting for any Retry-After delay.

        Raises TransientError, which `call_with_retries` does not retry, if the host is down.
        """
        with self._connection_slots:
            while (wait_s := self._paused_until - time.monotonic()) > 0:
                if wait_s > MAX_RETRY_WAIT_S:
                    message = f"the server's Retry-After header allows no requests for {wait_s:.0f} s"
                    raise TransientError(message, self._origin)
                time.sleep(wait_s)
            if time.monotonic() < self._cooldown_until:
                raise TransientError(self._last_error, self._origin)
            yield

    @contextmanager
    def record_failures(self, url: str) -> Iterator[None]:
        """Record whether the enclosed request for `url` gets a response.

        A connection error is converted to TransientError once the host is considered down. A host that
        accepts connections is down only after MAX_CONNECTIONS_PER_HOST distinct URLs have failed.
        """
        import aiohttp

        start_time = time.monotonic()
        try:
            yield
        except (aiohttp.ClientConnectionError, TimeoutError) as error:
            self._add_failure(url, error, start_time)
            is_connect_error = isinstance(
                error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
            )
            affects_all_urls = is_connect_error or len(self._failed_urls) >= MAX_CONNECTIONS_PER_HOST
            failure_duration_s = self._last_failure_time - self._first_failure_time
            if failure_duration_s < MIN_FAILURE_DURATION_S or not affects_all_urls:
                raise
            request_duration_s = self._last_failure_time - start_time
            if request_duration_s > MIN_FAILURE_DURATION_S:
                self._cooldown_until = self._last_failure_time + COOLDOWN_FACTOR * request_duration_s
            raise TransientError(self._last_error, self._origin) from None
        self._failed_urls = set()

    def pause_requests(self, retry_after: str) -> None:
        """Delay further requests by the header value `retry_after`: seconds, or an HTTP date."""
        with suppress(ValueError, OverflowError):
            if retry_after.strip().isdigit():
                delay_s = float(retry_after)
            else:
                delay_s = parsedate_to_datetime(retry_after).timestamp() - time.time()
            resume_time = time.monotonic() + min(delay_s, _MAX_RETRY_AFTER_S)
            self._paused_until = max(self._paused_until, resume_time)

    def _add_failure(self, url: str, error: Exception, start_time: float) -> None:
        expiry_time = max(self._last_failure_time, self._cooldown_until) + _FAILURE_EXPIRY_S
        if not self._failed_urls or start_time > expiry_time:
            self._first_failure_time = start_time
            self._failed_urls = set()
        self._last_failure_time = time.monotonic()
        self._last_error = describe_error(error)
        if len(self._failed_urls) < MAX_CONNECTIONS_PER_HOST:
            self._failed_urls.add(url)


get_cached_host = lru_cache(maxsize=1 << 16)(Host)
_cache_lock = threading.Lock()  # without it, concurrent cache misses create several Hosts for one origin


def get_origin(url: str) -> str:
    """Return the scheme, host and port of `url` in lowercase."""
    return "/".join(url.partition("?")[0].split("/", 3)[:3]).lower()


def get_host(url: str) -> Host:
    """Return this process's Host for the origin of `url`."""
    with _cache_lock:
        return get_cached_host(get_origin(url))


def interleave_hosts(urls: Sequence[str]) -> list[int]:
    """Return the indices of `urls` in round-robin order of hosts, so that many hosts are read concurrently.

    Paths and non-HTTP URLs come first.
    """
    url_counts = Counter[str]()
    round_numbers = []
    for url in urls:
        if is_web(url):
            origin = get_origin(url)
            url_counts[origin] += 1
            round_numbers.append(url_counts[origin])
        else:
            round_numbers.append(0)
    return sorted(range(len(urls)), key=round_numbers.__getitem__)

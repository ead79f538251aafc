"""One file from a server, with retries.

tensorstore fetches it, but takes a 204 for an absent file and hides `Retry-After`. So where it
gets no content, the server is asked directly what the matter is.
"""

from __future__ import annotations

import functools
import random
import re
import time
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from chunkplan._errors import Cancelled, ChunkError
from chunkplan._formats.remote import POLL_SECONDS, Late, Passing, awaited, load_tensorstore
from chunkplan._formats.voxels import REMOTE
from chunkplan._graph.cancel import cancelled
from chunkplan._secrets import redacted

_BACKOFF_SECONDS = (0.2, 0.4, 0.8, 1.6)
_MAX_RETRY_AFTER_SECONDS = 600
_MAX_BODY_BYTES = 2**16


class Endpoint:
    """What the downloads from one server share."""

    def __init__(self, kvstore: Any, timeout: float, stall_seconds: float) -> None:
        self.kvstore = kvstore
        self.timeout = timeout
        self.stall_seconds = stall_seconds
        self.paused_until = 0.0
        """Until when it has asked to be left alone."""


class Reply(NamedTuple):
    content: bytes | None
    """None if there is no such file."""
    tag: str | None = None
    """The same only while the file is. None if the server gives no way to tell."""


class Download:
    """It starts at once, and any number of threads may wait for it."""

    def __init__(self, endpoint: Endpoint, key: str, url: str, span: slice = slice(None)) -> None:
        """Only over HTTP can `url` be asked directly. A negative start counts from the end."""
        load_tensorstore()
        self._endpoint = endpoint
        self._url = url
        self._start = functools.partial(endpoint.kvstore.read, key, byte_range=span)
        self._wait_until(0)
        self.begun_at = time.monotonic()
        self.future = self._start()
        self._reply: Reply | None = None

    def result(self) -> Reply:
        backoffs = iter(_BACKOFF_SECONDS)
        while self._reply is None:
            try:
                self._reply = self._attempt()
            except Passing as fault:
                if (backoff := next(backoffs, None)) is None:
                    raise
                self._pause_if_asked(fault)
                self._wait_until(time.monotonic() + backoff * random.uniform(0.8, 1.2))
                self.future = self._start()
        return self._reply

    def _attempt(self) -> Reply:
        timeout = self._endpoint.timeout
        left = max(self.begun_at, self._endpoint.paused_until) + timeout - time.monotonic()
        try:
            read = awaited(self.future, self._url, max(left, 0))
        except Late:
            raise Late(self._url, timeout) from None
        if read.state == "missing":
            return Reply(None)
        if read.state != "value":
            raise ChunkError(f"{redacted(self._url)}: no content came [HTTP code 304 or 412]")
        # With no ETag to go by, a generation is a single byte.
        generation = read.stamp.generation
        return Reply(read.value, generation.hex() if len(generation) > 1 else None)

    def _pause_if_asked(self, fault: Passing) -> None:
        if not (self._url.startswith("http") and re.search("HTTP code (429|503)", str(fault))):
            return
        if self._endpoint.paused_until > time.monotonic():
            return
        answer = _answer(self._url, self._endpoint.stall_seconds)
        seconds = _retry_after(answer.headers) if answer is not None else 0
        if seconds > _MAX_RETRY_AFTER_SECONDS:
            raise ChunkError(f"{fault}. It asks for a wait of {seconds:,.0f} s")
        if seconds:
            self._endpoint.paused_until = time.monotonic() + seconds

    def _wait_until(self, moment: float) -> None:
        while (left := max(moment, self._endpoint.paused_until) - time.monotonic()) > 0:
            time.sleep(min(left, POLL_SECONDS))
            if cancelled():
                raise Cancelled


def status_of(url: str, stall_seconds: float) -> int | None:
    """None if the server cannot be reached."""
    answer = _answer(url, stall_seconds)
    return None if answer is None else int(answer.status)


def _answer(url: str, stall_seconds: float) -> Any:
    import urllib3

    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    headers = urllib3.make_headers(basic_auth=unquote(login) or None)
    try:
        # Unlike HEAD, this is allowed wherever reading is.
        answer = _pool(parts.scheme, host).urlopen(
            "GET",
            parts._replace(netloc=host).geturl(),
            headers=headers | {"Range": "bytes=0-0"},
            redirect=False,
            retries=False,
            timeout=stall_seconds,
            preload_content=False,
        )
        # A connection whose answer is read to its end is used again.
        answer.read(_MAX_BODY_BYTES, decode_content=False)
        answer.close()
        answer.release_conn()
    except (urllib3.exceptions.HTTPError, OSError, ValueError):
        return None
    return answer


def _retry_after(headers: Any) -> float:
    """It is a number of seconds, or a date."""
    text = headers.get("Retry-After", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    date = parsedate_tz(text)
    now = parsedate_tz(headers.get("Date"))
    return max(mktime_tz(date) - (mktime_tz(now) if now else time.time()), 0) if date else 0


@functools.lru_cache(maxsize=16)
def _pool(scheme: str, host: str) -> Any:
    from urllib.request import getproxies, proxy_bypass

    import urllib3

    options: dict[str, Any] = {"maxsize": REMOTE.slots}
    if scheme == "https":
        import ssl

        import certifi

        # Some builds of Python see none of the system's certificates.
        options["ssl_context"] = ssl.create_default_context()
        options["ssl_context"].load_verify_locations(certifi.where())
    proxies = getproxies()
    if not (proxy := proxies.get(scheme) or proxies.get("all")) or proxy_bypass(host):
        return urllib3.PoolManager(**options)
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    login = unquote(parts.netloc.rpartition("@")[0])
    headers = urllib3.make_headers(proxy_basic_auth=login or None)
    return urllib3.ProxyManager(parts.geturl(), proxy_headers=headers, **options)

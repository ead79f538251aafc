"""Servers and buckets: addresses, credentials, listings, and downloads with retries.

tensorstore signs requests and fetches files. It takes a 204 for an absent file, hides headers and
follows no redirect, so for those the server is asked directly.
"""

from __future__ import annotations

import functools
import math
import os
import random
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode, urljoin, urlsplit

from chunkplan._errors import Cancelled, ChunkError, InputError, SourceError, describe
from chunkplan._formats.metadata import MAX_METADATA_BYTES, parse_xml
from chunkplan._formats.voxels import REMOTE_PACE
from chunkplan._graph.op import cancelled
from chunkplan._secrets import redacted

SCHEMES = ("http", "https", "s3", "gs")
_TIMEOUT_SECONDS = 120.0
# A connection that stalls for this share of the time-out is dropped and tried again.
_STALL_SHARE = 1 / 8
# A download that is quicker than this is kept, even if the view has moved on.
_POLL_SECONDS = 0.5
_BACKOFF_SECONDS = (0.2, 0.4, 0.8, 1.6)
_MAX_RETRY_AFTER_SECONDS = 600
_MAX_REDIRECTS = 10
_MAX_BODY_BYTES = 2**16
_MAX_LISTING_PAGES = 21
# How a bucket says that it is not to be listed, as opposed to failing.
_NOT_LISTED = (301, 400, 401, 403, 404, 405, 501)
# A refusal for one of these reasons says nothing about the key.
_ABOUT_CREDENTIALS = re.compile(
    r"^UNAUTHENTICATED|HTTP code 401|ExpiredToken|InvalidAccessKeyId|SignatureDoesNotMatch"
)
# The names of parameters that sign a URL. The short ones are Azure's.
_CREDENTIAL = re.compile(
    r"x-(amz|goog)-.*|.*(token|signature|credential|secret|password|expires|policy|auth).*"
    r"|.*(access|api)[-_]?(key|id).*|key-pair-id|sig|s[ektpvr]|sk[a-z]+|s[pri][rtp]|ss",
    re.IGNORECASE,
)
_tensorstore_pids: set[int] = set()


class Forbidden(ChunkError):
    """The server answered 403. Some say this of a key that is merely absent."""


class Unauthorized(ChunkError):
    """The server wants credentials, or others."""


class Redirected(ChunkError):
    """The server answered with a redirect, which tensorstore does not follow."""


class NoRanges(ChunkError):
    """The server sends only whole files."""


class Transient(ChunkError):
    """The fault may be over at the next try."""


class TimedOut(ChunkError):
    """A file did not arrive in time."""

    def __init__(self, what: str, seconds: float) -> None:
        super().__init__(what, seconds)
        self.seconds = seconds

    def __str__(self) -> str:
        what = redacted(self.args[0])
        return f"{what} did not arrive within {self.seconds:g} s (CHUNKPLAN_TIMEOUT)"


class Reply(NamedTuple):
    content: bytes | None
    """It is None if there is no such file."""
    tag: str | None = None
    """It stays the same only while the file does. It is None if the server gives no ETag."""


class _Answer(NamedTuple):
    url: str
    status: int
    headers: Any
    body: bytes


class Server:
    """A host or a bucket, for one opening. It remembers the metadata that it was asked for."""

    def __init__(self, scheme: str, host: str, query: str = "", credentials: Any = None) -> None:
        self.scheme = scheme
        self.host = host
        self.query = query
        self.is_web = scheme.startswith("http")
        """Whether it is a web server rather than a bucket."""
        self.timeout_seconds = _timeout_seconds()
        self.paused_until = 0.0
        """The monotonic time until which it has asked to be left alone."""
        self.metadata: dict[str, Download] = {}
        self.refusal: str | None = None
        """What the server said when it last forbade a metadata file."""
        self._credentials = credentials
        self._stall_seconds = math.ceil(self.timeout_seconds * _STALL_SHARE)
        # tensorstore has no time-outs but these, which it reads before its first request. A
        # deadline of ours cannot replace them: a stalled request keeps its slot even if it is
        # cancelled, so after 32 stalls nothing more is sent to that server.
        stall = str(self._stall_seconds)
        os.environ.setdefault("TENSORSTORE_CURL_CONNECT_TIMEOUT_SECONDS", stall)
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", stall)
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")
        tensorstore = load_tensorstore()
        options: dict[str, Any] = {}
        for driver in ("http", "s3", "gcs"):
            options[f"{driver}_request_retries"] = {"max_retries": 0}
            options[f"{driver}_request_concurrency"] = {"limit": REMOTE_PACE.slots}
        context = tensorstore.Context(options)
        try:
            self.kvstore = tensorstore.KvStore.open(self._spec(), context=context).result()
        except ValueError as error:
            raise InputError(cause(error)) from error

    def url(self, key: str) -> str:
        if not self.is_web:
            return f"{self.scheme}://{self.host}/{key}"
        return f"{self.scheme}://{self.host}/{quote(key)}{'?' * bool(self.query)}{self.query}"

    def signed_in(self) -> Server | None:
        """Return this bucket with the user's credentials, or None if there are none to try.

        Buckets are first tried without, in case those are stale.
        """
        if self._credentials is not None or self.is_web:
            return None
        credentials = "default" if self.scheme == "gs" else next(_aws_credentials(), None)
        return None if credentials is None else Server(self.scheme, self.host, "", credentials)

    def status_of(self, key: str) -> int | None:
        """Ask for a key's HTTP status. Return None if that fails, or if requests are signed."""
        if self._credentials is None:
            with suppress(OSError):
                return self._get(self._web_url(key), is_probe=True).status
        return None

    def retry_after_seconds(self, key: str) -> float:
        """Ask a busy web server how long to wait. Return 0 if it does not say."""
        try:
            headers = self._get(self.url(key), is_probe=True).headers
        except OSError:
            return 0
        text = headers.get("Retry-After", "")
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
            return float(text)
        date = parsedate_tz(text)
        now = parsedate_tz(headers.get("Date"))
        return max(mktime_tz(date) - (mktime_tz(now) if now else time.time()), 0) if date else 0

    def destination(self, key: str) -> str | None:
        """Return the URL at which the redirects for a key end, even if nothing is there."""
        try:
            return self._follow(self.url(key)).url
        except OSError:
            return None

    def size_of(self, key: str) -> int:
        """Return a file's size in bytes if a web server or a public bucket says it, or else 0."""
        try:
            return int(self._follow(self._web_url(key)).headers.get("Content-Length", 0))
        except (OSError, ValueError):
            return 0

    def folders_in(self, key: str) -> list[str]:
        """List a public bucket's folders. tensorstore would list every chunk below them too."""
        if self.is_web:
            return []
        prefix = f"{key}/" if key else ""
        query = {"list-type": "2", "delimiter": "/", "prefix": prefix}
        what = f"the listing of {self.url(prefix)}"
        names = []
        for number in range(_MAX_LISTING_PAGES):
            url = f"{self._bucket_url()}?{urlencode(query)}"
            try:
                answer = self._follow(url, MAX_METADATA_BYTES + 1)
            except OSError as error:
                raise SourceError(f"{what} failed: {error}") from error
            if number == 0 and answer.status in _NOT_LISTED:
                return []
            if answer.status != HTTPStatus.OK:
                raise SourceError(f"{what} failed: HTTP code {answer.status}")
            page = parse_xml(answer.body, what)
            found = page.iterfind("CommonPrefixes/Prefix")
            names += [(each.text or "").removeprefix(prefix).strip("/") for each in found]
            if token := page.findtext("NextContinuationToken"):
                query["continuation-token"] = token
            elif page.tag != "ListBucketResult" or page.findtext("IsTruncated") == "true":
                raise SourceError(f"{what} failed: the server did not send all of it")
            else:
                return names
        raise SourceError(f"{what} is over {_MAX_LISTING_PAGES} pages; give the image's own URL")

    def _follow(self, url: str, max_bytes: int = 0) -> _Answer:
        answer = self._get(url, max_bytes)
        for _ in range(_MAX_REDIRECTS):
            if answer.status // 100 != 3 or "Location" not in answer.headers:
                break
            answer = self._get(urljoin(answer.url, answer.headers["Location"]), max_bytes)
        return answer

    def _get(self, url: str, max_bytes: int = _MAX_BODY_BYTES, is_probe: bool = False) -> _Answer:
        """Send one request, for a single byte if it is a probe. Any fault is an `OSError`."""
        import urllib3

        try:
            parts = urlsplit(url)
            login, _, host = parts.netloc.rpartition("@")
            headers = urllib3.make_headers(basic_auth=unquote(login) or None)
            # Unlike HEAD, GET is allowed wherever reading is.
            response = _pool(parts.scheme, host).urlopen(
                "GET",
                parts._replace(netloc=host).geturl(),
                headers=headers | ({"Range": "bytes=0-0"} if is_probe else {}),
                redirect=False,
                retries=False,
                timeout=self._stall_seconds,
                preload_content=False,
            )
            # A connection whose answer is read to its end is used again.
            body = response.read(max_bytes, decode_content=False)
            response.close()
            response.release_conn()
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            raise OSError(describe(error)) from error
        return _Answer(url, response.status, response.headers, body)

    def _web_url(self, key: str) -> str:
        return self.url(key) if self.is_web else f"{self._bucket_url()}/{quote(key)}"

    def _spec(self) -> dict[str, Any]:
        if self.scheme == "s3":
            credentials = {"type": self._credentials or "anonymous"}
            spec = {"driver": "s3", "bucket": self.host, "aws_credentials": credentials}
            if endpoint := _s3_endpoint():
                spec["endpoint"] = endpoint
                # Amazon tells each bucket's own region, which need not be the user's.
                if region := os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
                    spec["aws_region"] = region
            return spec
        if self.scheme == "gs" and self._credentials is not None:
            return {"driver": "gcs", "bucket": self.host}
        # The gcs driver would look for credentials, which a public bucket does not need.
        base_url = f"{self._bucket_url()}/" if self.scheme == "gs" else self.url("")
        return {"driver": "http", "base_url": base_url}

    def _bucket_url(self) -> str:
        if self.scheme == "gs":
            endpoint = os.environ.get("TENSORSTORE_GCS_HTTP_URL", "https://storage.googleapis.com")
        elif not (endpoint := _s3_endpoint()):
            return f"https://{self.host}.s3.amazonaws.com"
        return f"{endpoint.rstrip('/')}/{self.host}"


class Download:
    """A download of a file or a span of it. It starts at once, and many threads may wait for it."""

    def __init__(self, server: Server, key: str, span: slice = slice(None)) -> None:
        load_tensorstore()
        self._server = server
        self._key = key
        self._start = functools.partial(server.kvstore.read, key, byte_range=span)
        self._wait_until(0)
        self.begun_at = time.monotonic()
        self.future = self._start()
        self._reply: Reply | None = None

    def result(self) -> Reply:
        backoffs = iter(_BACKOFF_SECONDS)
        while self._reply is None:
            try:
                self._reply = self._attempt()
            except Transient as fault:
                if (backoff := next(backoffs, None)) is None:
                    raise
                self._pause_if_asked(fault)
                self._wait_until(time.monotonic() + backoff * random.uniform(0.8, 1.2))
                self.future = self._start()
        return self._reply

    def _attempt(self) -> Reply:
        server = self._server
        url = server.url(self._key)
        deadline = max(self.begun_at, server.paused_until) + server.timeout_seconds
        try:
            read = wait_for(self.future, url, deadline)
        except TimeoutError:
            raise TimedOut(url, server.timeout_seconds) from None
        if read.state == "missing":
            return Reply(None)
        if read.state != "value":
            raise ChunkError(f"{redacted(url)}: no content came [HTTP code 304 or 412]")
        # With no ETag to go by, a generation is a single byte.
        generation = read.stamp.generation
        return Reply(read.value, generation.hex() if len(generation) > 1 else None)

    def _pause_if_asked(self, fault: Transient) -> None:
        server = self._server
        is_busy = server.is_web and re.search("HTTP code (429|503)", str(fault))
        if is_busy and server.paused_until <= time.monotonic():
            if (seconds := server.retry_after_seconds(self._key)) > _MAX_RETRY_AFTER_SECONDS:
                raise ChunkError(f"{fault}. It asks for a wait of {seconds:,.0f} s")
            if seconds:
                server.paused_until = time.monotonic() + seconds

    def _wait_until(self, moment: float) -> None:
        while (left := max(moment, self._server.paused_until) - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))
            if cancelled():
                raise Cancelled


def load_tensorstore() -> Any:
    """Return tensorstore. Call this before each use, as it aborts a forked process."""
    _tensorstore_pids.add(os.getpid())
    if len(_tensorstore_pids) > 1:
        raise ChunkError(
            "this process was forked from one that had used tensorstore, which cannot run after "
            'a fork; start it with multiprocessing.get_context("spawn") instead'
        )
    import tensorstore

    return tensorstore


def wait_for(future: Any, what: object, deadline: float = math.inf) -> Any:
    """Return a tensorstore future's result, or raise `TimeoutError` at a monotonic deadline."""
    while True:
        try:
            return future.result(timeout=min(_POLL_SECONDS, max(deadline - time.monotonic(), 0)))
        except TimeoutError:
            if future.done() and (failure := future.exception()) is not None:
                raise _translated(failure, what) from None
        except ValueError as error:
            raise _translated(error, what) from None
        if cancelled():
            raise Cancelled
        if time.monotonic() > deadline:
            raise TimeoutError


def cause(error: BaseException) -> str:
    """Return a tensorstore error's message without its code, spec and source lines."""
    message = re.split(r" \[(?:tensorstore_spec|source locations|curl_code)", str(error))[0]
    return re.sub(r"^[A-Z_]+: ", "", message)


def _translated(error: BaseException, what: object) -> ChunkError:
    """Return our error for one of tensorstore's, with no secret in it."""
    message = cause(error)
    code = str(error).partition(":")[0]
    if "local file" in message:
        return ChunkError(redacted(message))
    message = redacted(message if "://" in message else f"{what}: {message}")
    if code in ("PERMISSION_DENIED", "UNAUTHENTICATED"):
        return (Unauthorized if _ABOUT_CREDENTIALS.search(str(error)) else Forbidden)(message)
    if re.search(r"HTTP code 30[12378]", message):
        return Redirected(f"{message}. That is a redirect; give the URL that it leads to")
    if "was ignored by server" in message:
        return NoRanges(
            f"{message}. Shards are read by byte range, so serve them from a server that honours "
            "Range"
        )
    is_passing = code in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED") or "HTTP code 5" in message
    return (Transient if is_passing else ChunkError)(message)


def lasting_parameters(query: str) -> list[str]:
    """Return the parameters of a query that may choose the data, without those that sign it.

    Any of them may still be a secret, so only a hash of them is ever stored.
    """
    parts = filter(None, query.split("&"))
    return sorted(each for each in parts if not _CREDENTIAL.fullmatch(each.partition("=")[0]))


def _timeout_seconds() -> float:
    text = os.environ.get("CHUNKPLAN_TIMEOUT") or _TIMEOUT_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise InputError(f"CHUNKPLAN_TIMEOUT must be a positive number of seconds, not {text!r}")
    return seconds


@functools.lru_cache(maxsize=16)
def _pool(scheme: str, host: str) -> Any:
    from urllib.request import getproxies, proxy_bypass

    import urllib3

    options: dict[str, Any] = {"maxsize": REMOTE_PACE.slots}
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


def _s3_endpoint() -> str:
    url = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
    return url.rstrip("/")


def _aws_credentials() -> Iterator[str]:
    """Yield tensorstore's names for where credentials may be, best first."""
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        yield "environment"
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true":
        yield "default"
    profiles = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    if Path(profiles).expanduser().is_file():
        yield "profile"

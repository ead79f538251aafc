"""Servers and buckets: addresses, credentials, listings and downloads."""

from __future__ import annotations

import functools
import math
import os
import random
import re
import time
from collections.abc import Iterator
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode, urlsplit

from chunkplan._errors import Cancelled, ChunkError, InputError, SourceError, describe
from chunkplan._formats.metadata import MAX_METADATA_BYTES, parsed_xml
from chunkplan._formats.voxels import REMOTE
from chunkplan._graph.op import cancelled
from chunkplan._secrets import redacted

# --- Load tensorstore, wait for it, and word its errors with no secret in them.

# A download that is quicker than this is kept, even if the view has moved on.
POLL_SECONDS = 0.5
# A refusal for one of these reasons says nothing about the key.
_ABOUT_CREDENTIALS = re.compile(
    r"^UNAUTHENTICATED|HTTP code 401|ExpiredToken|InvalidAccessKeyId|SignatureDoesNotMatch"
)
_tensorstore_pids: set[int] = set()


class Forbidden(ChunkError):
    """Some servers say this of a key that is merely absent."""


class Unauthorized(ChunkError):
    """The server wants credentials, or others."""


class Redirected(ChunkError):
    """tensorstore follows no redirect."""


class NoRanges(ChunkError):
    """The server sends only whole files."""


class Passing(ChunkError):
    """A fault that may be over at the next try."""


class Late(ChunkError):
    def __init__(self, what: str, seconds: float) -> None:
        super().__init__(what, seconds)
        self.seconds = seconds

    def __str__(self) -> str:
        what = redacted(self.args[0])
        return f"{what} did not arrive within {self.seconds:g} s (CHUNKPLAN_TIMEOUT)"


def load_tensorstore() -> Any:
    """Before each use of it, as it aborts a process that was forked after it had started."""
    _tensorstore_pids.add(os.getpid())
    if len(_tensorstore_pids) > 1:
        raise ChunkError(
            "this process was forked from one that had used tensorstore, which cannot run after "
            'a fork; start it with multiprocessing.get_context("spawn") instead'
        )
    import tensorstore

    return tensorstore


def awaited(future: Any, what: object, timeout: float = math.inf) -> Any:
    """The result of a tensorstore future, with its errors as ours."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return future.result(timeout=min(POLL_SECONDS, timeout))
        except TimeoutError:
            if future.done() and (failure := future.exception()) is not None:
                raise _translated(failure, what) from None
        except ValueError as error:
            raise _translated(error, what) from None
        if cancelled():
            raise Cancelled
        if time.monotonic() > deadline:
            raise Late(str(what), timeout)


def cause(error: BaseException) -> str:
    """tensorstore starts each message with a code, and ends it with its spec and source lines."""
    message = re.split(r" \[(?:tensorstore_spec|source locations|curl_code)", str(error))[0]
    return re.sub(r"^[A-Z_]+: ", "", message)


def _translated(error: BaseException, what: object) -> ChunkError:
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
    return (Passing if is_passing else ChunkError)(message)


# --- One file from a server, with retries.
#
# tensorstore fetches it, but takes a 204 for an absent file and hides `Retry-After`. So where it
# gets no content, the server is asked directly what the matter is.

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


# --- Servers and buckets, through tensorstore: addresses, credentials and listings.

SCHEMES = ("http", "https", "s3", "gs")
_TIMEOUT_SECONDS = 120.0
# A connection that stalls for this share of the time-out is dropped and tried again.
_STALL_SHARE = 1 / 8
_MAX_LISTING_PAGES = 21
# How a bucket says that it is not to be listed, as opposed to failing.
_NOT_LISTED = (301, 400, 401, 403, 404, 405, 501)
# The names of parameters that sign a URL. The short ones are Azure's.
_CREDENTIAL = re.compile(
    r"x-(amz|goog)-.*|.*(token|signature|credential|secret|password|expires|policy|auth).*"
    r"|.*(access|api)[-_]?(key|id).*|key-pair-id|sig|s[ektpvr]|sk[a-z]+|s[pri][rtp]|ss",
    re.IGNORECASE,
)


def _timeout_seconds() -> float:
    text = os.environ.get("CHUNKPLAN_TIMEOUT") or _TIMEOUT_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise InputError(f"CHUNKPLAN_TIMEOUT must be a positive number of seconds, not {text!r}")
    return seconds


class Server:
    """One host or bucket, for one opening. It remembers the metadata that it was asked for."""

    def __init__(self, scheme: str, host: str, query: str = "", credentials: Any = None) -> None:
        self.scheme = scheme
        self.host = host
        self.query = query
        self._credentials = credentials
        self.timeout = _timeout_seconds()
        # tensorstore has no time-outs but these, which it reads before its first request.
        stall = str(math.ceil(self.timeout * _STALL_SHARE))
        os.environ.setdefault("TENSORSTORE_CURL_CONNECT_TIMEOUT_SECONDS", stall)
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", stall)
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")
        tensorstore = load_tensorstore()
        options: dict[str, Any] = {}
        for driver in ("http", "s3", "gcs"):
            options[f"{driver}_request_retries"] = {"max_retries": 0}
            options[f"{driver}_request_concurrency"] = {"limit": REMOTE.slots}
        context = tensorstore.Context(options)
        try:
            kvstore = tensorstore.KvStore.open(self._spec(), context=context).result()
        except ValueError as error:
            raise InputError(cause(error)) from error
        self._endpoint = Endpoint(kvstore, self.timeout, int(stall))
        self.metadata: dict[str, Download] = {}
        self.refusal: str | None = None
        """What the server said when it last forbade a metadata file."""

    @property
    def is_web(self) -> bool:
        """Rather than a bucket."""
        return self.scheme.startswith("http")

    def url(self, key: str) -> str:
        if not self.is_web:
            return f"{self.scheme}://{self.host}/{key}"
        return f"{self.scheme}://{self.host}/{quote(key)}{'?' * bool(self.query)}{self.query}"

    def download(self, key: str, span: slice = slice(None)) -> Download:
        return Download(self._endpoint, key, self.url(key), span)

    def status_of(self, key: str) -> int | None:
        """None if it cannot be asked directly, as where requests must be signed."""
        if self._credentials is not None:
            return None
        return status_of(self._web_url(key), self._endpoint.stall_seconds)

    def signed_in(self) -> Server | None:
        """With the user's credentials. Buckets are first tried without, in case those are stale."""
        if self._credentials is not None or self.is_web:
            return None
        credentials = "default" if self.scheme == "gs" else next(_aws_credentials(), None)
        return None if credentials is None else Server(self.scheme, self.host, "", credentials)

    def folders_in(self, key: str) -> list[str]:
        """Only a public bucket can say. tensorstore would list every chunk below it too."""
        if self.is_web:
            return []
        from http.client import HTTPException
        from urllib.error import HTTPError

        prefix = f"{key}/" if key else ""
        query = {"list-type": "2", "delimiter": "/", "prefix": prefix}
        what = f"the listing of {self.url(prefix)}"
        names = []
        for number in range(_MAX_LISTING_PAGES):
            try:
                with self._request(f"{self._bucket_url()}?{urlencode(query)}") as reply:
                    page = parsed_xml(reply.read(MAX_METADATA_BYTES + 1), what)
            except (OSError, HTTPException) as error:
                if number == 0 and isinstance(error, HTTPError) and error.code in _NOT_LISTED:
                    return []
                raise SourceError(f"{what} failed: {describe(error)}") from error
            found = page.iterfind("CommonPrefixes/Prefix")
            names += [(each.text or "").removeprefix(prefix).strip("/") for each in found]
            if token := page.findtext("NextContinuationToken"):
                query["continuation-token"] = token
            elif page.tag != "ListBucketResult" or page.findtext("IsTruncated") == "true":
                raise SourceError(f"{what} failed: the server did not send all of it")
            else:
                return names
        raise SourceError(f"{what} is over {_MAX_LISTING_PAGES} pages; give the image's own URL")

    def destination(self, key: str) -> str | None:
        """Where a web server's redirects for a key end, even if nothing is there."""
        from urllib.error import HTTPError

        try:
            with self._request(self.url(key)) as reply:
                return str(reply.url)
        except HTTPError as error:
            return error.url
        except (OSError, ValueError):
            return None

    def size_of(self, key: str) -> int:
        """What a web server or a public bucket says, or 0."""
        try:
            with self._request(self._web_url(key)) as reply:
                return int(reply.length or 0)
        except (OSError, ValueError):
            return 0

    def _web_url(self, key: str) -> str:
        return self.url(key) if self.is_web else f"{self._bucket_url()}/{quote(key)}"

    def _request(self, url: str) -> Any:
        from http.client import HTTPException
        from urllib.error import HTTPError
        from urllib.request import urlopen

        try:
            return urlopen(url, timeout=self.timeout * _STALL_SHARE)
        except HTTPError as error:
            error.close()
            raise
        except HTTPException as error:
            raise OSError(error) from error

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


def lasting_parameters(query: str) -> list[str]:
    """Those that may choose the data. A signature is renewed while the voxels stay.

    Any of them may still be a secret, so only a hash of them is ever stored.
    """
    parts = filter(None, query.split("&"))
    return sorted(each for each in parts if not _CREDENTIAL.fullmatch(each.partition("=")[0]))


def _s3_endpoint() -> str:
    return (os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")).rstrip(
        "/"
    )


def _aws_credentials() -> Iterator[str]:
    """tensorstore's names for where credentials may be, best first."""
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        yield "environment"
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true":
        yield "default"
    profiles = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    if Path(profiles).expanduser().is_file():
        yield "profile"

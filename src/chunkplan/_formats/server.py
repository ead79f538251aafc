"""Servers and buckets, through tensorstore: addresses, credentials and listings."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from chunkplan._errors import InputError, SourceError, describe
from chunkplan._formats.download import Download, Endpoint, status_of
from chunkplan._formats.limits import MOST_METADATA_BYTES, parsed_xml
from chunkplan._formats.remote import cause, load_tensorstore
from chunkplan._formats.voxels import REMOTE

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
        self.scheme, self.host, self.query, self._credentials = scheme, host, query, credentials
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
                    page = parsed_xml(reply.read(MOST_METADATA_BYTES + 1), what)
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

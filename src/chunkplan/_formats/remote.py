"""Load tensorstore, wait for it, and word its errors with no secret in them."""

from __future__ import annotations

import math
import os
import re
import time
from typing import Any

from chunkplan._errors import Cancelled, ChunkError
from chunkplan._graph.cancel import cancelled
from chunkplan._secrets import redacted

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
    message, code = cause(error), str(error).partition(":")[0]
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

"""Wait for what tensorstore fetches, and word its errors with no secret in them."""

from __future__ import annotations

import math
import re
import time
from typing import Any

from chunkplan._errors import Cancelled, ChunkError
from chunkplan._graph.cancel import cancelled
from chunkplan._secrets import redacted

# A download that is quicker than this is kept, even if the view has moved on.
_POLL_SECONDS = 0.5
# A refusal for one of these reasons says nothing about the key.
_ABOUT_CREDENTIALS = re.compile(
    r"^UNAUTHENTICATED|HTTP code 401|ExpiredToken|InvalidAccessKeyId|SignatureDoesNotMatch"
)


class Forbidden(ChunkError):
    """Some servers say this of a key that is merely absent."""


class Unauthorized(ChunkError):
    """The server wants credentials, or others."""


class Redirected(ChunkError):
    """tensorstore follows no redirect."""


class Absent(ChunkError):
    """A chunk is not stored under the key that was tried."""


def awaited(future: Any, what: object, timeout: float = math.inf) -> Any:
    """The result of a tensorstore future, with its errors as ours."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return future.result(timeout=min(_POLL_SECONDS, timeout))
        except TimeoutError:
            if future.done() and (failure := future.exception()) is not None:
                raise _translated(failure, what) from None
        except ValueError as error:
            raise _translated(error, what) from None
        if cancelled():
            raise Cancelled
        if time.monotonic() > deadline:
            raise ChunkError(
                f"{redacted(str(what))} did not arrive within {timeout:g} s (CHUNKPLAN_TIMEOUT)"
            )


def cause(error: BaseException) -> str:
    """tensorstore starts each message with a code, and ends it with its spec and source lines."""
    message = re.split(r" \[(?:tensorstore_spec|source locations|curl_code)", str(error))[0]
    return re.sub(r"^[A-Z_]+: ", "", message)


def _translated(error: BaseException, what: object) -> ChunkError:
    message, code = cause(error), str(error).partition(":")[0]
    is_local = "local file" in message
    message = redacted(message if is_local or "://" in message else f"{what}: {message}")
    if str(error).startswith("NOT_FOUND: chunk"):
        return Absent(message)
    if code in ("PERMISSION_DENIED", "UNAUTHENTICATED") and not is_local:
        return (Unauthorized if _ABOUT_CREDENTIALS.search(str(error)) else Forbidden)(message)
    if re.search(r"HTTP code 30[12378]", message):
        return Redirected(f"{message}. That is a redirect; give the URL that it leads to")
    if "was ignored by server" in message:
        message += ". Shards are read by byte range, so serve them from a server that honours Range"
    return ChunkError(message)

"""Keep the password, the query and the fragment of a URL out of all that is shown or stored."""

from __future__ import annotations

import logging
import re
from urllib.parse import unquote

# Our own schemes hold no secret, though a URL inside one may. A `Path` drops one of the slashes.
_START = r"(?:(?<=\w)(?<!warp)(?<!file)(?<!dataset)(?<!synthetic)://|\bhttps?:/(?!/))"
# A password that was not percent-encoded may hold any character. No port starts as it does.
_USER = rf"({_START})(?:[^/:?#\[\s]*:(?!//|\d*(?:[/?#\s]|$))\S*|[^/?#\s]*)@"
_IN_PROSE = (
    re.compile(_USER, re.IGNORECASE),
    re.compile(rf"({_START}(?:(?!: )[^?#\n])*(?<! )[?#])(?=\S*\w)\S*[^\s:;,.)'\"]", re.IGNORECASE),
)
_IN_ADDRESS = (
    re.compile(_USER.replace(r"\S*", ".*").replace(r"\s", ""), re.IGNORECASE | re.DOTALL),
    re.compile(rf"({_START}[^?#]*[?#]).+", re.IGNORECASE | re.DOTALL),
)
_MARKS = re.compile("[@?#%]")
_QUOTED = re.compile(r"""(?<!\w)(['"])(\s*[\w+.-]+:/(?:\\.|(?!\1)[^\\\n])*)\1""")
_ENCODED = re.compile(r"[a-z0-9]{2,12}%(?:25)*3A%(?:25)*2F[^\s?&'\"]*", re.IGNORECASE)


def redacted(text: str, *, is_address: bool = False) -> str:
    """The text, less whatever may be a secret in its URLs.

    In a sentence, a space ends a URL that is not in quotes. If the text `is_address`, nothing does.
    """
    if not _MARKS.search(text):
        return text
    text = _ENCODED.sub(_encoded, text)
    if not is_address:
        text = _QUOTED.sub(lambda m: m[1] + redacted(m[2], is_address=True) + m[1], text)
    user, query = _IN_ADDRESS if is_address else _IN_PROSE
    return query.sub(r"\1...", user.sub(r"\1", text))


def _encoded(match: re.Match[str]) -> str:
    """A URL inside another, such as the image of a ``warp://``."""
    url = match[0]
    while (decoded := unquote(url)) != url:
        url = decoded
    shown = redacted(url, is_address=True)
    return match[0] if shown == url else shown


def _redact_record(record: logging.LogRecord) -> bool:
    if (shown := redacted(message := record.getMessage())) != message:
        record.msg = shown
        record.args = ()
    return True


logging.getLogger("chunkplan").addFilter(_redact_record)

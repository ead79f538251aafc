"""What people type or drop, as a place and a path inside it."""

from __future__ import annotations

import itertools
import os
import re
import string
import unicodedata
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urlsplit

from chunkplan._errors import SourceError
from chunkplan._files import expanded
from chunkplan._formats.place import OnDisk, OnServer, Place
from chunkplan._formats.server import SCHEMES, Server

MOST_CHARACTERS = 8192
"""Of a path or a URL. Neither file systems nor servers take more."""
_SCHEME = re.compile(r"([a-z][\w+.-]+)://", re.IGNORECASE)
# How Neuroglancer says what a URL holds. We find that out for ourselves.
_FORMAT_HINT = re.compile(
    r"^(?:precomputed|zarr[23]?|n5)://|\|(?:zarr[23]?|n5|neuroglancer-precomputed):$"
)
_METADATA_FILE = re.compile(r"zarr\.json|\.z(array|attrs|group|metadata)|attributes\.json|info")


def scheme_of(text: str) -> str:
    match = _SCHEME.match(text)
    return match[1].lower() if match else ""


def url_parts(text: str) -> SplitResult:
    try:
        return urlsplit(text)
    except ValueError:
        raise SourceError("what follows :// is not a valid name or address") from None


def cleaned(text: str) -> str:
    """Without what copying a path may have put around it."""
    bare = text.strip().strip("\"'")
    if bare != text and _exists(Path(text)):
        return text
    # Java writes a file URL with one slash.
    return re.sub(r"^file:/(?!/)", "file:///", _FORMAT_HINT.sub("", bare))


def located(text: str) -> tuple[Place, str]:
    """The last place on the path that exists, and the rest: a member of a file, or a pattern."""
    if not text:
        raise SourceError("the path is empty")
    scheme = {"gcs": "gs"}.get(scheme_of(text), scheme_of(text))
    if scheme in SCHEMES:
        return _on_server(scheme, text)
    if (path := local_path(text)) is None:
        raise SourceError(f"{scheme}:// is not supported")
    return _on_disk(path.absolute())


def local_path(text: str) -> Path | None:
    """The path that was typed, pasted or dropped. None for a URL that is not a file's."""
    text = cleaned(text)
    if scheme_of(text) == "file":
        from urllib.request import url2pathname

        host, slash, path = text[len("file://") :].partition("/")
        text = url2pathname(f"{'' if host in ('', 'localhost') else '//' + host}{slash}{path}")
    elif scheme_of(text):
        return None
    _check_nameable(text)
    return expanded(text)


def anchored(text: str) -> str:
    """What means the same from any working folder."""
    if (path := local_path(text)) is None:
        return cleaned(text)
    return str(path.resolve() if ".." in path.parts else path.absolute())


def _check_nameable(path: str) -> None:
    try:
        is_valid = b"\0" not in os.fsencode(path)
    except UnicodeError:
        is_valid = False
    if not is_valid:
        raise SourceError("the path has a character that no file's name can have")


def _on_server(scheme: str, text: str) -> tuple[Place, str]:
    url = url_parts(text)
    if not url.netloc:
        raise SourceError("it names no host or bucket")
    is_web = scheme.startswith("http")
    key = unquote(url.path) if is_web else text.partition(url.netloc + "/")[2]
    # As a browser does. With a space in it, nothing would show where a URL ends in a message.
    query = quote(url.query * is_web, string.punctuation)
    root = OnServer(Server(scheme, url.netloc.replace(" ", "%20"), query), "")
    key, inner = re.fullmatch(r"(?is)(.*?(?:\.xml(?=/setup\d)|$))/?(.*)", key).groups()  # type: ignore[union-attr]
    return _holder(root / key), inner.strip("/")


def _on_disk(path: Path) -> tuple[Place, str]:
    path = path.resolve() if ".." in path.parts else path
    for known in (path, *path.parents):
        # macOS and its network drives keep accents apart from their letters.
        others = (Path(unicodedata.normalize(form, str(known))) for form in ("NFC", "NFD"))
        spellings = itertools.chain([known], others)
        if (found := next(filter(_exists, spellings), None)) is not None:
            inner = "/".join(path.parts[len(known.parts) :])
            return (OnDisk(found) if inner or found.is_dir() else _holder(OnDisk(found))), inner
    raise SourceError("no such file or folder")


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):
        return False


def _holder(place: Place) -> Place:
    """A metadata file stands for what it describes."""
    if _METADATA_FILE.fullmatch(place.name):
        place = place / ".."
    if place.parts[-2:] == ("OME", "METADATA.ome.xml"):
        return place / "../.."
    return place / ".." if place.name == "OME" and place.json(".zgroup") is not None else place

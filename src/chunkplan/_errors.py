"""The errors that a user can cause."""

from chunkplan._secrets import redacted


class ChunkplanError(Exception):
    """Base of every error that a user can cause. The message names the cause."""

    def __init__(self, *args: object) -> None:
        # Errors end up in logs and bug reports.
        super().__init__(*(redacted(each) if isinstance(each, str) else each for each in args))


class InputError(ChunkplanError, ValueError):
    """An argument or a parameter is not valid."""


class SourceError(ChunkplanError):
    """A source cannot be opened."""


class DeviceError(ChunkplanError):
    """The device that was asked for does not work."""


class ChunkError(ChunkplanError):
    """A chunk could not be read or computed."""


class Changed(ChunkError):
    """A source is no longer what its earlier chunks were read from."""


class ExportError(ChunkplanError):
    """An export cannot start, or has stopped."""


class Occupied(ExportError):
    """An export is in the way, which `overwrite` would replace."""


class Cancelled(ChunkplanError):
    """Nobody wants the result any more. An op raises it, and so does a cancelled request."""


def describe(error: BaseException) -> str:
    """Say what went wrong, with the type only where the message may need it."""
    if isinstance(error, ChunkplanError) and str(error):
        return str(error)
    return redacted(f"{type(error).__name__}: {error}".removesuffix(": "))

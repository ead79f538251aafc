"""The errors that a user can cause."""


class ChunkplanError(Exception):
    """Base of every error that a user can cause. The message names the cause."""


class InputError(ChunkplanError, ValueError):
    """An argument or a parameter is not valid."""


class SourceError(ChunkplanError):
    """A source cannot be opened."""


class DeviceError(ChunkplanError):
    """The device that was asked for does not work."""


class ChunkError(ChunkplanError):
    """A chunk could not be read or computed."""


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
    return f"{type(error).__name__}: {error}".removesuffix(": ")

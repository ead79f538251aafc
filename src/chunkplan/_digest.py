"""The hash behind stage keys and the kernel cache."""

import hashlib


def digest(*parts: object) -> str:
    """Hash values whose `repr` says everything about them."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()

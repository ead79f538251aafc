"""The built-in ops."""

from chunkplan.ops._filters import Gaussian
from chunkplan.ops._pointwise import Threshold

__all__ = ["Gaussian", "Threshold"]

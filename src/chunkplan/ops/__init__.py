"""The built-in ops."""

from chunkplan.ops._filters import (
    Close,
    DifferenceOfGaussians,
    Dilate,
    Erode,
    Gaussian,
    GradientMagnitude,
    LaplacianOfGaussian,
    LocalMaxima,
    Mean,
    Median,
    Open,
    TopHat,
    UnsharpMask,
)
from chunkplan.ops._geometry import BlockMatch, Downsample, SelectChannel, Warp
from chunkplan.ops._model import Model
from chunkplan.ops._pointwise import (
    Add,
    Cast,
    Clip,
    Divide,
    Gamma,
    Invert,
    Mask,
    Multiply,
    Normalize,
    Scale,
    Subtract,
    Threshold,
)
from chunkplan.ops._wrap import wrap

# In the order of the widget's list.
__all__ = [  # noqa: RUF022
    "Gaussian",
    "Mean",
    "Median",
    "DifferenceOfGaussians",
    "LaplacianOfGaussian",
    "GradientMagnitude",
    "UnsharpMask",
    "Erode",
    "Dilate",
    "Open",
    "Close",
    "TopHat",
    "LocalMaxima",
    "Threshold",
    "Scale",
    "Clip",
    "Gamma",
    "Invert",
    "Normalize",
    "Cast",
    "SelectChannel",
    "Downsample",
    "Add",
    "Subtract",
    "Multiply",
    "Divide",
    "Mask",
    "BlockMatch",
    "Warp",
    "Model",
    "wrap",
]

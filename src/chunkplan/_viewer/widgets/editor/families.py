"""Ops by family, and the words that find them."""

from __future__ import annotations

import difflib
import inspect
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from chunkplan import ops
from chunkplan._graph.op import Op

_OWN = "Your own"
# With what people may call each, besides its name and its summary.
_FAMILIES: dict[str, dict[type[Op], str]] = {
    "Smooth": {
        ops.Gaussian: "blur denoise noise low pass filter",
        ops.Median: "denoise noise despeckle salt pepper hot pixels blur rank filter",
        ops.Mean: "blur denoise average uniform filter",
    },
    "Enhance": {
        ops.TopHat: "background subtraction rolling ball flatten illumination tophat",
        ops.DifferenceOfGaussians: "dog band pass bandpass background blobs spots filter",
        ops.LaplacianOfGaussian: "log blobs spots mexican hat filter",
        ops.GradientMagnitude: "sobel outline border membrane filter",
        ops.UnsharpMask: "deblur crisp high pass filter",
    },
    "Segment": {
        ops.Threshold: "otsu binarize binarise binary cutoff foreground",
        ops.LocalMaxima: "peaks puncta beads detect find maximum points",
        ops.Model: "deep learning neural unet cnn ai predict inference",
    },
    "Morphology": {
        ops.Erode: "erosion shrink minimum thin",
        ops.Dilate: "dilation grow expand maximum",
        ops.Open: "opening clean specks",
        ops.Close: "closing holes gaps",
    },
    "Intensity": {
        ops.Normalize: "normalise contrast stretch rescale percentiles brightness",
        ops.Clip: "clamp limit saturate percentiles outliers",
        ops.Scale: "linear brightness contrast constant",
        ops.Gamma: "power contrast brightness",
        ops.Invert: "negative inverse",
        ops.Cast: "type bit depth 8-bit 16-bit 32-bit uint8 uint16 float",
    },
    "Combine": {
        ops.Add: "sum plus arithmetic",
        ops.Subtract: "minus difference background dark frame arithmetic",
        ops.Multiply: "product times arithmetic",
        ops.Divide: "ratio flat field flatfield shading arithmetic",
        ops.Mask: "apply region roi",
    },
    "Channels and size": {
        ops.SelectChannel: "split extract colour color",
        ops.Downsample: "binning resize shrink resample subsample reduce",
    },
    "Register": {
        ops.BlockMatch: "registration alignment drift motion optical flow correlation",
        ops.Warp: "registration alignment transform affine deform shift rotate",
    },
}
_BUILT_IN = {cls: (name, words) for name, own in _FAMILIES.items() for cls, words in own.items()}


@dataclass(frozen=True)
class Entry:
    cls: type[Op]
    family: str
    synonyms: str = ""

    def rank(self, query: Sequence[str]) -> int | None:
        """Lower is better; None unless each word of `query` starts one of its own."""
        name = _words(title_of(self.cls))
        if "".join(query) == "".join(name):
            return 0
        known: list[str] = []
        for rank, text in enumerate(self._texts, 1):
            known += _words(text)
            if all(any(each.startswith(word) for each in known) for word in query):
                return rank
        return None

    @property
    def _texts(self) -> tuple[str, ...]:
        return title_of(self.cls), f"{self.synonyms} {self.family}", summary_of(self.cls)


def entries(installed: Iterable[type[Op]], seen: Iterable[type[Op]] = ()) -> list[Entry]:
    """Family by family. Another package's ops are a family, and so are those of scripts."""
    found = {cls: Entry(cls, *words) for cls, words in _BUILT_IN.items()}
    for cls in sorted(installed, key=_package):
        found.setdefault(cls, Entry(cls, _package(cls)))
    for cls in seen:
        found.setdefault(cls, Entry(cls, _OWN))
    return list(found.values())


def search(among: Sequence[Entry], text: str) -> list[Entry]:
    """Best first. If nothing matches, it is taken for a misspelling."""
    if not (query := _words(text)):
        return list(among)
    if found := _ranked(among, query):
        return found
    known = {word for entry in among for each in entry._texts[:2] for word in _words(each)}
    return _ranked(among, [(difflib.get_close_matches(w, known, 1, 0.8) or [w])[0] for w in query])


def name_of(cls: type[Op]) -> str:
    return str(getattr(cls, "name", cls.__name__))


def title_of(cls: type[Op]) -> str:
    name = name_of(cls).replace("_", " ").strip()
    return name[:1].upper() + name[1:]


def summary_of(cls: type[Op]) -> str:
    """For someone who reads no Python."""
    first = inspect.cleandoc(cls.__doc__ or "").partition("\n")[0]
    return re.sub(r", like `scipy[\w.]+`|`", "", first)


def _ranked(among: Sequence[Entry], query: Sequence[str]) -> list[Entry]:
    ranks = {entry: rank for entry in among if (rank := entry.rank(query)) is not None}
    return sorted(ranks, key=ranks.__getitem__)


def _package(cls: type[Op]) -> str:
    return cls.__module__.partition(".")[0]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())

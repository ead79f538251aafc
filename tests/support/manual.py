"""The examples in the README and the manual, and the files that they name."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

import chunkplan as cp

ROOT = Path(__file__).parents[2]
PAGES = {
    page.name: page.read_text("utf-8")
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
}


def blocks(language=r"\w*"):
    """Each fenced block, as (page, language, text)."""
    for name, text in PAGES.items():
        for found, body in re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE):
            if re.fullmatch(language, found):
                yield name, found, body


def scripts(*, with_window):
    return [
        pytest.param(code, id=page)
        for page, _, code in blocks("python")
        if ("import napari" in code) == with_window
    ]


def commands(*, with_window):
    """The arguments of each different `chunkplan` command."""
    found = {}
    for page, _, body in blocks("sh"):
        for line in filter(re.compile(r"[^#]*\bchunkplan ").match, body.splitlines()):
            program, *arguments = shlex.split(line, comments=True)
            assert program == "chunkplan", f"{page} has a command that cannot be run: {line}"
            if (arguments[0] in ("view", "demo")) == with_window:
                found[tuple(arguments)] = f"{page}-{arguments[0]}"
    return [pytest.param(arguments, id=label) for arguments, label in found.items()]


def run_script(code):
    """From a file, since a kernel needs its source."""
    Path("example.py").write_text(code, "utf-8")
    return runpy.run_path("example.py")


def write_files_named_in(text):
    """In the current folder. `recipe.yaml` is the manual's own recipe."""
    if "recipe.yaml" in text:
        ((_, _, recipe),) = blocks("yaml")
        Path("recipe.yaml").write_text(recipe, "utf-8")
        _write_image("data/embryo.ome.zarr", channels=2)
    for name in ("image.ome.zarr", "other.ome.zarr"):
        if name in text:
            _write_image(name, channels=2 if "--recipe" in text else None)
    if "unet.onnx" in text:
        pytest.importorskip("onnx")
        from tests.support.networks import convolutions

        convolutions(Path("unet.onnx"), channels=(1, 1), pads=1)


def _write_image(path, channels=None):
    zarr = pytest.importorskip("zarr")
    with cp.Engine("cpu") as engine:
        data = cp.Pipeline("synthetic://cells?shape=16,96,96", engine=engine).read()
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    scale = [0.5] * 3
    if channels:
        data, axes = np.stack([data] * channels), [{"name": "c", "type": "channel"}, *axes]
        scale = [1, *scale]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": scale}]}
    ome = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [level]}]}
    zarr.create_group(path, attributes={"ome": ome}).create_array("0", data=data)

"""Public files written by other tools."""

import hashlib
import json

import pytest

import chunkplan as cp
from tests.formats.writers import members_of
from tests.support.reference import CORPUS, needs_corpus
from tests.support.server import Server

pytestmark = needs_corpus
ENTRIES = json.loads((CORPUS / "manifest.json").read_text("utf-8")) if CORPUS.is_dir() else []
IN_CHUNK_FILES = [
    entry for entry in ENTRIES if "zarr" in entry["format"] or "n5" in entry["format"]
]


def check(entry, root, read):
    target = f"{root}/{entry['path']}"
    source = cp.open(members_of(target)["0"] if "bioformats2raw" in entry["format"] else target)
    info = source.info()
    assert [list(source.info(i).shape) for i in range(source.num_levels)] == entry["shapes"]
    assert info.dtype == entry["dtype"]
    assert info.kind == ("label" if "labels" in entry["format"] else "image")
    assert "".join(info.axes) == "".join(entry["axes"] or "zyx").replace("s", "c")
    sizes = entry["voxel_size"] or [None] * len(info.axes)
    assert info.voxel_size == pytest.approx([size or 1 for size in sizes], rel=1e-12)
    assert list(info.units) == (entry["units"] or [None] * len(info.axes))
    assert hashlib.sha256(read(source).tobytes()).hexdigest() == entry["sha256"]


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["format"])
def test_each_file_matches_the_manifest(read, entry):
    check(entry, CORPUS, read)


@pytest.mark.parametrize("entry", IN_CHUNK_FILES, ids=lambda entry: entry["format"])
def test_each_store_matches_it_from_a_server_too(read, entry):
    with Server(CORPUS) as server:
        check(entry, server.url, read)


@pytest.mark.parametrize(
    ("name", "sizes", "offset", "unit"),
    [
        ("cosem_F", (128, 64, 32), (30, 29, 28), "nm"),
        ("cosem_ms/s1", (64, 64, 64), (28, 28, 28), "nm"),
        ("c0/s1", (26, 22, 14), (7.5, 4.5, 3), "mm"),
        ("n5v_ds", (2, 2, 2), (0.5, 0.5, 0.5), None),
        ("n5v_pr-ds", (3, 3, 3), (0.75, 0.75, 0.75), "mm"),
        ("n5v_pra-ds", (3, 3, 3), (0.75, 0.75, 0.75), None),
        ("others/resOff", (1.5, 1.5, 1.5), (12.3, 12.3, 12.3), None),
    ],
)
def test_every_spelling_of_an_n5_resolution(name, sizes, offset, unit):
    info = cp.open(members_of(CORPUS / "test.n5").get(name, CORPUS / "test.n5" / name)).info()
    assert (info.voxel_size, info.offset, info.units) == (sizes, offset, (unit,) * 3)


@pytest.mark.parametrize(
    ("container", "xml"),
    [
        ("mri-stack.n5", "mri-stack-n5.xml"),
        ("mri-stack.n5/setup0/timepoint0/s0", "mri-stack-n5.xml"),
        ("multi-resolution-mri-stack.h5", "multi-resolution-mri-stack.xml"),
    ],
)
def test_a_bigdataviewer_container_finds_its_xml(container, xml):
    assert cp.open(CORPUS / container).info() == cp.open(CORPUS / xml).info()

import numpy as np
import pytest
import tifffile
import zarr

import chunkplan as cp
from chunkplan import ops
from tests.export.stores import assert_holds, files_in, noise, write_source

ARRAY = noise((6, 8))


def assert_refused(pipeline, path, tmp_path, message):
    before = sorted(tmp_path.rglob("*")), files_in(tmp_path)
    with pytest.raises(cp.ChunkplanError, match=message):
        cp.export(pipeline, path, overwrite=True)
    assert (sorted(tmp_path.rglob("*")), files_in(tmp_path)) == before


@pytest.fixture
def earlier(engine, tmp_path):
    """An export, which `overwrite` would replace if nothing read it."""
    return cp.export(cp.Pipeline(ARRAY, engine=engine), tmp_path / "data" / "earlier.zarr")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("data/earlier.zarr", "is an input"),
        ("data/other/../earlier.zarr/", "is an input"),
        ("link", "is an input"),
        ("data", "holds .* an input"),
        ("data/earlier.zarr/tables/new", "is inside .* an input"),
        ("link/0", "is inside .* an input"),
    ],
)
def test_it_never_goes_onto_its_source(engine, tmp_path, earlier, target, message):
    (tmp_path / "link").symlink_to(earlier)
    assert_refused(cp.Pipeline(earlier, engine=engine), f"{tmp_path}/{target}", tmp_path, message)


@pytest.mark.parametrize("how", ["op", "name", "zarr array"])
def test_it_never_goes_onto_any_other_input(engine, tmp_path, earlier, how):
    cp.Pipeline(earlier, name="before", engine=engine)
    source, steps = {
        "op": (ARRAY, [ops.Subtract(str(earlier))]),
        "name": ("dataset://before", []),
        "zarr array": (zarr.open_array(earlier / "0"), []),
    }[how]
    assert_refused(cp.Pipeline(source, steps, engine=engine), earlier, tmp_path, "an input")


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        ("out", "is a file"),
        ("out/thesis.docx", "is not an export"),
        ("out/zarr.json", "is not an export"),
        ("out.partial", "holds something else"),
        ("out.partial/notes.txt", "holds something else"),
        ("out.partial/old/notes.txt", "holds something else"),
    ],
)
def test_it_never_replaces_other_files(engine, tmp_path, stray, message):
    (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / stray).write_text("mine")
    assert_refused(cp.Pipeline(ARRAY, engine=engine), tmp_path / "out", tmp_path, message)


def test_it_never_replaces_another_writers_zarr(engine, tmp_path):
    other = write_source(tmp_path / "other.zarr", ARRAY, (3, 4))
    assert_refused(cp.Pipeline(ARRAY, engine=engine), other, tmp_path, "is not an export")


@pytest.mark.parametrize("added", ["labels", "0/notes"])
def test_it_never_replaces_an_export_that_was_added_to(engine, tmp_path, earlier, added):
    (earlier / added).mkdir()
    assert_refused(cp.Pipeline(ARRAY, engine=engine), earlier, tmp_path, f"holds {added}, which")


def test_litter_is_no_obstacle_and_a_link_is_followed(engine, tmp_path, earlier):
    (partial := earlier.with_name(f"{earlier.name}.partial")).mkdir()
    for folder in (earlier, earlier / "0", partial):
        (folder / "@eaDir").mkdir()
        for name in (".DS_Store", "thumbs.db", ".directory"):
            (folder / name).write_text("")
    (link := tmp_path / "link").symlink_to(earlier)
    assert cp.export(cp.Pipeline(ARRAY + 1, engine=engine), link, overwrite=True) == earlier
    assert_holds(link, [ARRAY + 1])
    assert not partial.exists()


def test_it_may_go_into_the_folder_of_its_planes(engine, tmp_path):
    for number in range(2):
        tifffile.imwrite(tmp_path / f"z{number}.tif", ARRAY + number)
    path = cp.export(cp.Pipeline(tmp_path, engine=engine), tmp_path / "Größe 1.ome.zarr")
    assert_holds(path, [np.stack([ARRAY, ARRAY + 1])])


@pytest.mark.parametrize("name", ["out.btf", "new/out.PNG/", "out.h5", "out.n5", "o.zarr.zip"])
def test_a_name_that_promises_another_format_is_refused(engine, tmp_path, name):
    p = cp.Pipeline(ARRAY, engine=engine)
    assert_refused(p, f"{tmp_path}/{name}", tmp_path, r"cannot be written as .* \w+\.ome\.zarr")


def test_a_path_that_an_op_holds_as_text_is_an_input(engine, tmp_path, earlier):
    def reading(**parameters):
        op = ops.wrap(lambda block, **_: block, 0, **parameters)
        return cp.Pipeline(ARRAY, [op], engine=engine)

    assert_refused(reading(flat=str(earlier)), earlier, tmp_path, "is an input")
    assert_refused(reading(files={"a": f"{earlier}/zarr.json"}), earlier, tmp_path, "holds")
    assert_holds(cp.export(reading(logs=str(tmp_path)), earlier, overwrite=True), [ARRAY])

"""Write sources, and read exports back, with libraries other than ours."""

import numpy as np
import pytest
import zarr

import chunkplan as cp
from chunkplan._export.ome_zarr import OmeZarrWriter


def write_source(path, array, chunks):
    zarr.create_array(path, data=array, chunks=chunks, overwrite=True)
    return str(path)


def noise(shape, dtype=np.uint16, seed=0):
    return np.random.default_rng(seed).integers(1, 250, shape).astype(dtype)


def ome_of(path):
    attributes = zarr.open_group(path, mode="r").attrs.asdict()
    return attributes.get("ome", attributes)


def levels_of(path):
    group = zarr.open_group(path, mode="r")
    return [group[each["path"]][...] for each in ome_of(path)["multiscales"][0]["datasets"]]


def files_in(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    return {each.relative_to(folder).as_posix(): each.read_bytes() for each in files}


def halved(array, factors, taken=None):
    """Box by box, from the voxels that exist."""
    result = np.empty([-(-n // f) for n, f in zip(array.shape, factors, strict=True)], array.dtype)
    for at in np.ndindex(result.shape):
        box = array[tuple(slice(i * f, (i + 1) * f) for i, f in zip(at, factors, strict=True))]
        if taken is not None:
            result[at] = box[tuple(min(taken, side - 1) for side in box.shape)]
        else:
            mean = sum(box.ravel().tolist()) / box.size
            result[at] = round(mean) if array.dtype.kind in "iu" else mean
    return result


def pyramid_of(array, count, is_sampled=False):
    levels = [array]
    while len(levels) < count:
        taken = (len(levels) - 1) % 2 if is_sampled else None
        levels.append(halved(levels[-1], (2,) * array.ndim, taken))
    return levels


def assert_holds(path, expected):
    levels = levels_of(path)
    assert len(levels) == len(expected)
    for level, wanted in zip(levels, expected, strict=True):
        np.testing.assert_array_equal(level, wanted, strict=True)


def in_napari_ome_zarr(path):
    """The layers that napari makes of what that plugin reads."""
    from napari.components import ViewerModel
    from napari_ome_zarr import napari_get_reader

    viewer = ViewerModel()
    for data, arguments, kind in napari_get_reader(str(path))(str(path)):
        getattr(viewer, f"add_{kind}")(data, **arguments)
    return list(viewer.layers)


def stopped(monkeypatch, *arguments, **options):
    """An export whose disk fails at its fourth write."""
    write, turns = OmeZarrWriter.write, iter(range(3))

    def failing(*given):
        if next(turns, None) is None:
            raise OSError("the disk has gone")
        write(*given)

    with monkeypatch.context() as patch:
        patch.setattr(OmeZarrWriter, "write", failing)
        with pytest.raises(cp.ChunkplanError, match="the disk has gone"):
            cp.export(*arguments, **options)

"""The volumes that the benchmarks read. Each store is written once in a run."""

import numpy as np

import chunkplan as cp


def nuclei(shape):
    with cp.Engine("cpu") as engine:
        cells = cp.Pipeline("synthetic://cells", engine=engine)
        return cells.read(0, tuple(slice(2000, 2000 + side) for side in shape))


def create(path, shape):
    """uint8 in 64^3 blosc-zstd chunks."""
    import zarr

    codec = zarr.codecs.BloscCodec(cname="zstd", clevel=3)
    return zarr.create_array(path, shape=shape, dtype="u1", chunks=(64,) * 3, compressors=codec)


def as_image(path, scales=((1, 1, 1),)):
    """Wrap the arrays at `path`/0 and on as an OME-Zarr image, which every peer can open."""
    import zarr

    axes = [{"name": name, "type": "space"} for name in "zyx"]
    datasets = [
        {"path": str(level), "coordinateTransformations": [{"type": "scale", "scale": [*scale]}]}
        for level, scale in enumerate(scales)
    ]
    image = {"axes": axes, "datasets": datasets}
    zarr.open_group(path, mode="a").attrs["ome"] = {"version": "0.5", "multiscales": [image]}
    return str(path)


def stored_nuclei(folder, shape):
    """An image, whose array is at /0."""
    path = folder / f"{_name(shape)}.zarr"
    if not path.exists():
        create(path / "0", shape)[:] = nuclei(shape)
        as_image(path)
    return str(path)


def loaded_nuclei(folder, shape):
    """From a file, so that the process need not compute them."""
    path = folder / f"{_name(shape)}.npy"
    if not path.exists():
        np.save(path, nuclei(shape))
    return np.load(path)


def _name(shape):
    return "x".join(map(str, shape))

"""The stores that the benchmarks read."""

import zarr
from zarr.codecs import BloscCodec

import chunkplan as cp


def create(path, shape):
    """uint8 in 64^3 blosc-zstd chunks."""
    codec = BloscCodec(cname="zstd", clevel=3)
    return zarr.create_array(path, shape=shape, dtype="u1", chunks=(64,) * 3, compressors=codec)


def write_nuclei(path, shape):
    with cp.Engine("cpu") as engine:
        create(path, shape)[:] = cp.Pipeline("synthetic://cells", engine=engine).read(
            0, tuple(slice(2000, 2000 + side) for side in shape)
        )
    return path


def as_image(path, scales=((1, 1, 1),)):
    """Wrap the arrays at `path`/0 and on as an OME-Zarr image, which every peer can open."""
    axes = [{"name": name, "type": "space"} for name in "zyx"]
    datasets = [
        {"path": str(level), "coordinateTransformations": [{"type": "scale", "scale": [*scale]}]}
        for level, scale in enumerate(scales)
    ]
    image = {"axes": axes, "datasets": datasets}
    zarr.open_group(path, mode="a").attrs["ome"] = {"version": "0.5", "multiscales": [image]}
    return str(path)

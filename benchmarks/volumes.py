"""The volumes that the benchmarks read. Each store is written once in a run."""

import numpy as np

import chunkplan as cp


def nuclei(shape):
    with cp.Engine("cpu") as engine:
        cells = cp.Pipeline("synthetic://cells", engine=engine)
        return cells.read(0, tuple(slice(2000, 2000 + side) for side in shape))


def balls():
    """A 256 x 512 x 512 mask of 5,000 balls of radius 7, of which many touch."""
    mask = np.zeros((256, 512, 512), np.uint8)
    ball = sum(along**2 for along in np.ogrid[-7:8, -7:8, -7:8]) <= 7**2
    for z, y, x in np.random.default_rng(0).integers(0, np.subtract(mask.shape, 14), (5000, 3)):
        mask[z : z + 15, y : y + 15, x : x + 15] |= ball
    return mask


def create(path, shape, side=64, shard_side=None):
    """uint8 in blosc-zstd chunks, which are cubes."""
    import zarr

    codec = zarr.codecs.BloscCodec(cname="zstd", clevel=3)
    layout = {"chunks": (side,) * 3, "shards": shard_side and (shard_side,) * 3}
    return zarr.create_array(path, shape=shape, dtype="u1", compressors=codec, **layout)


def opened(path):
    import tensorstore

    # Syncing each of many thousand files would take most of a run.
    spec = {"driver": "zarr3", "kvstore": f"file://{path}/", "context": {"file_io_sync": False}}
    return tensorstore.open(spec).result()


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


def stored_nuclei(folder, shape, side=64, shard_side=None):
    """An image, whose array is at /0."""
    path = folder / f"{_name(shape)}-in-{side}-in-{shard_side or side}.zarr"
    if not path.exists():
        create(path / "0", shape, side, shard_side)
        opened(path / "0").write(nuclei(shape)).result()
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

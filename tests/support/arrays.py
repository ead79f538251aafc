"""Unusual but ordinary arrays: every dtype, and every way to lie in memory."""

import numpy as np

REAL_DTYPES = ("b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8")
COMPLEX_DTYPES = ("c8", "c16")
NOT_NUMBERS = ("S3", "U3", "M8[s]", "m8[s]", [("red", "u1"), ("green", "u1")])
ODD_FLOATS = (np.nan, np.inf, -np.inf, -0.0)


def voxels(dtype, shape, seed=0, *, is_finite=False):
    """Integers are small, or anywhere in their range, or at its ends. A few floats are odd."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < 0.6
    if dtype.kind == "c":
        parts = [voxels(f"f{dtype.itemsize // 2}", shape, seed + i) for i in range(2)]
        return np.stack(parts, -1).view(dtype)[..., 0]
    if dtype.kind == "f":
        data, ends = random.normal(20, 40, shape).astype(dtype), () if is_finite else ODD_FLOATS
    else:
        ends = (np.iinfo(dtype).min, np.iinfo(dtype).max)
        data = random.integers(*ends, shape, dtype, endpoint=True)
        data = np.where(random.random(shape) < 0.5, data, data % 100)
    for place, value in zip(random.permutation(data.size), ends, strict=False):
        data.flat[place] = value
    return data


def swapped(data):
    return data.astype(data.dtype.newbyteorder())


def layouts(data, folder):
    """The voxels of `data`, by the way that they lie in memory. Some lie in files in `folder`."""
    backwards, every_other = (slice(None, None, step) for step in (-1, 2))
    wide = np.ones([2 * side for side in data.shape], data.dtype)
    wide[(every_other,) * data.ndim] = data
    records = np.zeros(data.shape, [("flag", "u1"), ("value", data.dtype)])
    records["value"] = data
    np.save(folder / "plain.npy", data)
    np.save(folder / "odd.npy", np.asfortranarray(swapped(data)))
    unaligned = np.frombuffer(b"\0" + data.tobytes(), data.dtype, offset=1)
    return {
        "swapped": swapped(data),
        "Fortran": np.asfortranarray(data),
        "reversed": np.flip(data).copy()[(backwards,) * data.ndim],
        "strided": wide[(every_other,) * data.ndim],
        "field": records["value"],
        "read-only and unaligned": unaligned.reshape(data.shape),
        "memmap": np.load(folder / "plain.npy", mmap_mode="r"),
        "swapped Fortran memmap": np.load(folder / "odd.npy", mmap_mode="r"),
    }

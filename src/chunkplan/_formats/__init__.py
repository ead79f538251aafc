"""Readers for file formats and for other libraries' arrays.

A reader is a function from a path or a `Place` to a `StoredSource`, which holds a `Voxels` and an
`ArrayInfo` for each level. To add a format, write that function and name it in `detect.py`.
`makers.open_mrc` is a short one to copy.

Readers: `zarr`, `n5`, `precomputed`, `bdv`, `hdf5`, `tiff`, `makers`, `arrays` and `synthetic`.
What they share: `place` and `server` say where bytes are; `raw` and `tensor` read and decode them;
`voxels` and `series` arrange arrays; `metadata` and `stored` describe them, and `overrides`
corrects the description. `recorded` reads what an export says of itself, and `czi_directory`
tells a CZI mosaic's gaps from damage.
"""

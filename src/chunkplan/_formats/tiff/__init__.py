"""TIFF, through tifffile. Importing this package or `exported` does not import tifffile.

`file` opens one file and `folder` many, which `names` arranges. `opening` gets tifffile's series,
`pages` reads their voxels, and `makers` knows each instrument maker's tags.
"""

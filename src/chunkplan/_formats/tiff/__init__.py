"""TIFF, through tifffile. Importing this package does not import tifffile.

`file` opens one file and `folder` many, which `names` arranges. `pages` gets tifffile's series
and reads their voxels, and `makers` knows each instrument maker's tags.
"""

"""BigDataViewer: an XML file, and the HDF5, N5 or zarr container that it describes."""

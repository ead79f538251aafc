"""BigDataViewer: an XML file, and the HDF5 or N5 container that it describes."""

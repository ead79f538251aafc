"""`Pipeline`, `Engine`, `open` and the dask array."""

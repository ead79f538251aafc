"""Whole-volume runs, on this machine or on dask.distributed."""

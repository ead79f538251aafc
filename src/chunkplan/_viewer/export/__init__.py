"""Exports that are started from napari."""

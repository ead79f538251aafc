"""TIFF, OME-TIFF, ImageJ hyperstacks, slides, and folders of them."""

"""The lazy layer, the plan overlay and the widgets. The only importer of napari and Qt."""

"""N5: plain, n5-viewer and COSEM."""

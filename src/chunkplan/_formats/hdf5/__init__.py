"""HDF5: plain, ilastik and Imaris."""

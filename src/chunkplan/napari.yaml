name: napari-chunkplan
display_name: Chunkplan
categories: ["Image Processing", "Visualization"]
contributions:
  commands:
    - id: napari-chunkplan.widget
      title: Workbench
      python_name: chunkplan._viewer.widgets.dock:ChunkplanWidget
    - id: napari-chunkplan.demo
      title: Open the terabyte demo
      python_name: chunkplan._viewer.reader:open_sample
    - id: napari-chunkplan.registration
      title: Open the registration demo
      python_name: chunkplan._viewer.reader:open_registration_sample
    - id: napari-chunkplan.reader
      title: Open a volume lazily
      python_name: chunkplan._viewer.reader:get_reader
    - id: napari-chunkplan.writer
      title: Export a layer as OME-Zarr
      python_name: chunkplan._viewer.export:write_layer
    - id: napari-chunkplan.tiff_writer
      title: Export a layer as OME-TIFF
      python_name: chunkplan._viewer.export:write_tiff
  readers:
    - command: napari-chunkplan.reader
      accepts_directories: true
      filename_patterns:
        ["*.zarr", "*.n5", "*.tif", "*.tiff", "*.btf", "*.tf2", "*.tf8", "*.ome", "*.lsm", "*.stk",
         "*.svs", "*.ndpi", "*.qptiff", "*.scn", "*.h5", "*.hdf5", "*.hdf", "*.he5", "*.ims", "*.xml",
         "*.nd2", "*.czi", "*.lif", "*.lof", "*.mrc", "*.mrcs", "*.st", "*.ali", "*.rec", "*.map",
         "*.mrc.gz", "*.map.gz", "*.nii", "*.nii.gz", "*.dv", "*.r3d", "*.oib", "*.oir", "*.vsi",
         "*zarr.json", "*attributes.json", "*.zarray", "*.zattrs", "*.zgroup", "*.zmetadata",
         "info", "*.ozx", "*.zarr.zip", "*.yaml", "*.yml", "*://*"]
  # napari has no graph layers. A second type ranks these behind its own writers, which would
  # otherwise lose names with no ending, and Save to Folder, to whichever plugin was found first.
  writers:
    - command: napari-chunkplan.writer
      display_name: OME-Zarr
      layer_types: ["image", "graph?"]
      filename_extensions: [".zarr"]
    - command: napari-chunkplan.writer
      display_name: OME-Zarr
      layer_types: ["labels", "graph?"]
      filename_extensions: [".zarr"]
    # With ".ome.tif" these would take such names from napari's own writer, for every layer.
    - command: napari-chunkplan.tiff_writer
      display_name: OME-TIFF
      layer_types: ["image", "graph?"]
      filename_extensions: [".tif", ".tiff"]
    - command: napari-chunkplan.tiff_writer
      display_name: OME-TIFF
      layer_types: ["labels", "graph?"]
      filename_extensions: [".tif", ".tiff"]
  widgets:
    - command: napari-chunkplan.widget
      display_name: Workbench
  sample_data:
    - command: napari-chunkplan.demo
      key: cells
      display_name: Nuclei (1 TB, processed live)
    - command: napari-chunkplan.registration
      key: registration
      display_name: Deformed nuclei (1 TB, registered live)

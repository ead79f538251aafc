name: napari-chunkplan
display_name: Chunkplan
categories: ["Image Processing", "Visualization"]
contributions:
  commands:
    - id: napari-chunkplan.widget
      title: Pipeline and plan
      python_name: chunkplan._viewer.widgets.dock:ChunkplanWidget
    - id: napari-chunkplan.demo
      title: Open the terabyte demo
      python_name: chunkplan._viewer.demo:open_sample
  widgets:
    - command: napari-chunkplan.widget
      display_name: Pipeline and plan
  sample_data:
    - command: napari-chunkplan.demo
      key: cells
      display_name: Nuclei (1 TB, processed live)

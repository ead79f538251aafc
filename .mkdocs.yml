site_name: napari-chunkplan
site_dir: .site
theme:
  name: readthedocs
  # It would load a script from another site.
  highlightjs: false
extra_css: [style.css]
markdown_extensions:
  - toc:
      permalink: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - objects.md
  - widget.md
  - plans.md
  - batching.md
  - ops.md
  - writing.md
  - formats.md
  - gpu.md
  - export.md
  - performance.md
  - architecture.md
  - api.md

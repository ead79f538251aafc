version: 1
source:
  path: data/cells.h5/raw/stack
  axes: zcyx
  voxel_size: [2, 0.5, 0.5]
  units: µm
  offset: [10, 0, 0, 0]
  chunks: 4
  kind: image
  forbidden_is_empty: true
  channel: 1
ops:
  - add:
      other: [data/b.tif, data/a.tif]
  - mask:
      mask:
        from:
          path: data/a.tif
          repeat: {z: 2}
          order: zxy
        kind: mask

version: 1
source: synthetic://cells?shape=16,64,64
ops:
  - gaussian: {sigma: [1, 2, 2], truncate: 3, per_plane: true}
  - mean: {size: 3, per_plane: true}
  - median: {size: 1.5 um, per_plane: true}
  - difference_of_gaussians: {low_sigma: 1, high_sigma: 2, truncate: 3, per_plane: true}
  - laplacian_of_gaussian: {sigma: 1, truncate: 3, per_plane: true}
  - gradient_magnitude: {sigma: 1, truncate: 3, per_plane: true}
  - unsharp_mask: {sigma: 1, amount: 0.5, truncate: 3, per_plane: true}
  - erode: {size: 3, per_plane: true}
  - dilate: {size: 3, per_plane: true}
  - open: {size: 3, per_plane: true}
  - close: {size: 3, per_plane: true}
  - top_hat: {size: 3, per_plane: true, dark: true}
  - local_maxima: {size: 3, threshold: 10, per_plane: true}
  - threshold: {low: 1, high: 18446744073709551615}
  - scale: {gain: 2, offset: -1}
  - clip: {low: -.inf, high: 5}
  - gamma: {gamma: 0.5}
  - invert: {maximum: 255}
  - normalize: {low: 0, high: 100, clip: true}
  - cast: {dtype: uint16}
  - select_channel: {channel: 1}
  - downsample: {factor: 2, per_plane: true}
  - add: {other: dataset://source}
  - subtract: {other: dataset://source}
  - multiply: {other: dataset://source}
  - divide: {other: dataset://source}
  - mask: {mask: dataset://source, fill: 7}
  - block_match:
      fixed: dataset://source
      window: 8
      search: 2
      stride: 4
      min_score: 0.25
      per_plane: true
      level: 0
  - warp:
      field: null
      affine: [[1, 0, 0, 0], [0, 1, 0, 2], [0, 0, 1, 0]]
  - model:
      path: models/net.onnx
      halo: 2
      block: [8, 16, 16]
      channels: 2
      overlap: 1
      batch: 4
      stride: 2
      kind: image
      level: null

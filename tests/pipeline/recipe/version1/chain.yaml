version: 1
name: nuclei
source: synthetic://cells?shape=16,64,64
chunks: [8, 32, 32]
padding: zero
ops:
  - gaussian:
      sigma: 0.5 µm
  - median:
      size: [1, 3, 3]
    enabled: false
  - top_hat: {size: 5, per_plane: true}
  - scale
  - threshold: 1e2

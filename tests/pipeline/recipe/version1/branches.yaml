version: 1
ops:
  - subtract:
      other: dataset://background
  - mask:
      mask:
        source: dataset://background
        ops:
          - threshold:
              low: 2.5
              high: .inf
      fill: -1
  - add:
      other: warp://synthetic://cells?shape=16,64,64&seed=2&affine=1,0,0,0,0,1,0,2,0,0,1,0
inputs:
  background:
    source: dataset://source
    chunks: 16
    ops:
      - gaussian:
          sigma: 4.0

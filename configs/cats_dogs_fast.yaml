# The cat and dog photos from scratch again, with the means that make a short run accurate.
data:
  path: ../data/cats_dogs
  size: 64
  val: 0.05

augment:
  flip: horizontal
  shift: 0.08
  fill: reflect

model:
  - whiten: {kernel: 2, stride: 2}      # fitted to the photos, not learned; the stride halves their sides
  - conv: {filters: 32, padding: same}
  - pool: max                           # before the norm, which then has a quarter of the work
  - batchnorm
  - activation: gelu
  - conv: {filters: 32, padding: same, batchnorm: true, activation: gelu}
  - conv: {filters: 96, padding: same}
  - pool: max
  - batchnorm
  - activation: gelu
  - conv: {filters: 96, padding: same, batchnorm: true, activation: gelu}
  - conv: {filters: 128, padding: same}
  - pool: max
  - batchnorm
  - activation: gelu
  - conv: {filters: 128, padding: same, batchnorm: true, activation: gelu}
  - global_pool: avg
  - output: softmax

train:
  epochs: 14
  batch_size: 100
  optimizer: muon
  fixed_norm: true
  init: identity
  momentum: 0.6
  warmup: 0.02
  label_smoothing: 0.1

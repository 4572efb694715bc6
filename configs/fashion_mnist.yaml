# Zalando's 70,000 grey pictures of clothes, downloaded on first use. For a quick try, add --set train.epochs=2.
data:
  path: fashion-mnist
  size: 28
  color: gray
  val: 0.02

augment:
  flip: horizontal
  shift: 0.05
  erase: 0.4

model:
  - whiten: {kernel: 3, padding: same, activation: gelu}
  - conv: {filters: 48, padding: same}
  - pool: max                 # before the norm, which then has a quarter of the work
  - batchnorm
  - activation: gelu
  - conv: {filters: 64, padding: same, batchnorm: true, activation: gelu}
  - conv: {filters: 128, padding: same}
  - pool: max
  - batchnorm
  - activation: gelu
  - conv: {filters: 128, padding: same, batchnorm: true, activation: gelu}
  - conv: {filters: 192, padding: same}
  - pool: max
  - batchnorm
  - activation: gelu
  - conv: {filters: 192, padding: same, batchnorm: true, activation: gelu}
  - global_pool: avg
  - output: softmax

train:
  epochs: 24
  batch_size: 400
  optimizer: muon
  lr: 0.005
  fixed_norm: true
  init: identity
  momentum: 0.6
  warmup: 0.02
  label_smoothing: 0.1

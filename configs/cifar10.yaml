# CIFAR-10, downloaded on first use. The recipe follows Keller Jordan's airbench, the speed record on this data.
data:
  path: cifar10
  size: 32
  val: 0.02

augment:
  flip: horizontal
  shift: 0.07                 # about 2 pixels
  fill: reflect

model:
  - whiten: {kernel: 2, activation: gelu}
  - conv: {filters: 64, padding: same}
  - pool: max                 # before the norm, which then has a quarter of the work
  - batchnorm
  - activation: gelu
  - conv: {filters: 64, padding: same, batchnorm: true, activation: gelu}
  - repeat:                   # these layers twice, each time with weights of their own
      times: 2
      layers:
        - conv: {filters: 256, padding: same}
        - pool: max
        - batchnorm
        - activation: gelu
        - conv: {filters: 256, padding: same, batchnorm: true, activation: gelu}
  - global_pool: max
  - output: softmax

train:
  epochs: 10
  batch_size: 500
  optimizer: muon
  fixed_norm: true
  init: identity
  momentum: 0.6
  warmup: 0.02
  label_smoothing: 0.2

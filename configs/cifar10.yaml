# CIFAR-10, downloaded on first use: a small residual network that a laptop trains in minutes.
data:
  path: cifar10
  size: 32
  val: 0.04

augment:
  flip: horizontal
  shift: 0.08
  fill: reflect

model:
  - conv: {filters: 32, padding: same, batchnorm: true}
  - pool: max
  - conv: {filters: 64, padding: same, batchnorm: true}
  - pool: max
  - residual:                 # adds its input to what these layers make of it
      - conv: {filters: 64, padding: same, batchnorm: true}
  - conv: {filters: 128, padding: same, batchnorm: true}
  - pool: max
  - residual:
      - conv: {filters: 128, padding: same, batchnorm: true}
  - global_pool: avg
  - output: softmax

train:
  epochs: 5
  batch_size: 256
  optimizer: muon
  label_smoothing: 0.1

# Ten ImageNet classes from scratch, under the rules of Imagenette's leaderboard: 128 px and 5 epochs.
# The photos are imagenette2-160 from https://github.com/fastai/imagenette.
data:
  path: ../data/imagenette/train
  test: ../data/imagenette/val        # grades the last epoch, and chooses nothing
  val: 0
  size: 128
  resize: crop

augment:
  flip: horizontal
  shift: 0.1
  fill: reflect

model:
  - whiten: {kernel: 2, stride: 2, activation: gelu}
  - conv: {filters: 48, padding: same}
  - pool: max
  - batchnorm
  - activation: gelu
  - conv: &normed {filters: 48, padding: same, batchnorm: true, activation: gelu}
  - conv: {filters: 128, padding: same}
  - pool: max
  - batchnorm
  - activation: gelu
  - conv: {<<: *normed, filters: 128}   # the options named `normed` above, with other filters
  - repeat:
      times: 2
      layers:
        - conv: {filters: 256, padding: same}
        - pool: max
        - batchnorm
        - activation: gelu
        - residual:
            - conv: {<<: *normed, filters: 256}
            - conv: {<<: *normed, filters: 256}
  - global_pool: avg
  - output: softmax

train:
  epochs: 5
  batch_size: 64
  optimizer: muon
  lr: 0.006
  fixed_norm: true
  init: identity
  momentum: 0.6
  warmup: 0.02
  label_smoothing: 0.1

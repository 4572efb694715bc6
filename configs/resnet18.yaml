# ResNet-18 (He and others, 2015): each block learns what to add to its input.
data:
  path: ../data/imagenette/train      # see imagenette.yaml, or use --set data.path=FOLDER
  size: 224
  resize: crop

augment: {flip: horizontal, zoom: 0.2, shift: 0.1}

model:
  - conv: {filters: 64, kernel: 7, stride: 2, padding: same, batchnorm: true}
  - pool: {size: 3, stride: 2, padding: same}
  - repeat:
      times: 2
      layers:
        - residual:
            - conv: &c64 {filters: 64, padding: same, batchnorm: true}    # &c64 names these options, and *c64 repeats them
            - conv: *c64
        - activation: relu            # after the sum, in place of the last conv's own
  # Where a block changes the shape, its input goes through a 1x1 convolution, which is added for you.
  - residual: [conv: {<<: *c64, filters: 128, stride: 2}, conv: &c128 {<<: *c64, filters: 128}]
  - activation: relu
  - residual: [conv: *c128, conv: *c128]
  - activation: relu
  - residual: [conv: {<<: *c64, filters: 256, stride: 2}, conv: &c256 {<<: *c64, filters: 256}]
  - activation: relu
  - residual: [conv: *c256, conv: *c256]
  - activation: relu
  - residual: [conv: {<<: *c64, filters: 512, stride: 2}, conv: &c512 {<<: *c64, filters: 512}]
  - activation: relu
  - residual: [conv: *c512, conv: *c512]
  - activation: relu
  - global_pool: avg
  - output: softmax

train:
  epochs: 30

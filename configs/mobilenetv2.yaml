# MobileNetV2 (Sandler and others, 2018). A block widens its input sixfold with a 1x1 convolution, filters each channel
# on its own, and narrows it again with no activation. Blocks that keep their shape are residual.
data:
  path: ../data/imagenette/train      # see imagenette.yaml, or use --set data.path=FOLDER
  size: 224
  resize: crop

augment: {flip: horizontal, zoom: 0.2, shift: 0.1}

model:
  - conv: {filters: 32, stride: 2, padding: same, batchnorm: true, activation: relu6}
  - depthwise: &filter {padding: same, batchnorm: true, activation: relu6}    # &filter names these options
  - conv: &narrow {filters: 16, kernel: 1, batchnorm: true, activation: linear}

  - conv: &widen {filters: 96, kernel: 1, batchnorm: true, activation: relu6}
  - depthwise: {<<: *filter, stride: 2}      # <<: takes the named options, and the rest change them
  - conv: {<<: *narrow, filters: 24}
  - residual: [conv: {<<: *widen, filters: 144}, depthwise: *filter, conv: {<<: *narrow, filters: 24}]

  - conv: {<<: *widen, filters: 144}
  - depthwise: {<<: *filter, stride: 2}
  - conv: {<<: *narrow, filters: 32}
  - repeat:
      times: 2
      layers:
        - residual: [conv: {<<: *widen, filters: 192}, depthwise: *filter, conv: {<<: *narrow, filters: 32}]

  - conv: {<<: *widen, filters: 192}
  - depthwise: {<<: *filter, stride: 2}
  - conv: {<<: *narrow, filters: 64}
  - repeat:
      times: 3
      layers:
        - residual: [conv: {<<: *widen, filters: 384}, depthwise: *filter, conv: {<<: *narrow, filters: 64}]

  - conv: {<<: *widen, filters: 384}
  - depthwise: *filter
  - conv: {<<: *narrow, filters: 96}
  - repeat:
      times: 2
      layers:
        - residual: [conv: {<<: *widen, filters: 576}, depthwise: *filter, conv: {<<: *narrow, filters: 96}]

  - conv: {<<: *widen, filters: 576}
  - depthwise: {<<: *filter, stride: 2}
  - conv: {<<: *narrow, filters: 160}
  - repeat:
      times: 2
      layers:
        - residual: [conv: {<<: *widen, filters: 960}, depthwise: *filter, conv: {<<: *narrow, filters: 160}]

  - conv: {<<: *widen, filters: 960}
  - depthwise: *filter
  - conv: {<<: *narrow, filters: 320}

  - conv: {<<: *widen, filters: 1280}
  - global_pool: avg
  - dropout: 0.2
  - output: softmax

train:
  epochs: 30

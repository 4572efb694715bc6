# GoogLeNet (Szegedy and others, 2014) with the paper's filters, less its local response normalisation and its two
# auxiliary classifiers. Each Inception block looks at its input through windows of several sizes at once.
data:
  path: ../data/imagenette/train      # see imagenette.yaml, or use --set data.path=FOLDER
  size: 224
  resize: crop

augment: {flip: horizontal, zoom: 0.2, shift: 0.1}

model:
  - conv: {filters: 64, kernel: 7, stride: 2, padding: same}
  - &halve {pool: {size: 3, stride: 2, padding: same}}    # &halve names this layer, and *halve repeats it
  - conv: {filters: 64, kernel: 1}
  - conv: {filters: 192, padding: same}
  - *halve
  - branches:     # 3a. A 1x1 convolution first thins the channels, which makes the larger ones cheap
      - [conv: {filters: 64, kernel: 1}]
      - [conv: {filters: 96, kernel: 1}, conv: {filters: 128, padding: same}]
      - [conv: {filters: 16, kernel: 1}, conv: {filters: 32, kernel: 5, padding: same}]
      - [&pool {pool: {size: 3, stride: 1, padding: same}}, conv: {filters: 32, kernel: 1}]
  - branches:     # 3b
      - [conv: {filters: 128, kernel: 1}]
      - [conv: {filters: 128, kernel: 1}, conv: {filters: 192, padding: same}]
      - [conv: {filters: 32, kernel: 1}, conv: {filters: 96, kernel: 5, padding: same}]
      - [*pool, conv: {filters: 64, kernel: 1}]
  - *halve
  - branches:     # 4a
      - [conv: {filters: 192, kernel: 1}]
      - [conv: {filters: 96, kernel: 1}, conv: {filters: 208, padding: same}]
      - [conv: {filters: 16, kernel: 1}, conv: {filters: 48, kernel: 5, padding: same}]
      - [*pool, conv: {filters: 64, kernel: 1}]
  - branches:     # 4b
      - [conv: {filters: 160, kernel: 1}]
      - [conv: {filters: 112, kernel: 1}, conv: {filters: 224, padding: same}]
      - [conv: {filters: 24, kernel: 1}, conv: {filters: 64, kernel: 5, padding: same}]
      - [*pool, conv: {filters: 64, kernel: 1}]
  - branches:     # 4c
      - [conv: {filters: 128, kernel: 1}]
      - [conv: {filters: 128, kernel: 1}, conv: {filters: 256, padding: same}]
      - [conv: {filters: 24, kernel: 1}, conv: {filters: 64, kernel: 5, padding: same}]
      - [*pool, conv: {filters: 64, kernel: 1}]
  - branches:     # 4d
      - [conv: {filters: 112, kernel: 1}]
      - [conv: {filters: 144, kernel: 1}, conv: {filters: 288, padding: same}]
      - [conv: {filters: 32, kernel: 1}, conv: {filters: 64, kernel: 5, padding: same}]
      - [*pool, conv: {filters: 64, kernel: 1}]
  - branches:     # 4e
      - [conv: {filters: 256, kernel: 1}]
      - [conv: {filters: 160, kernel: 1}, conv: {filters: 320, padding: same}]
      - [conv: {filters: 32, kernel: 1}, conv: {filters: 128, kernel: 5, padding: same}]
      - [*pool, conv: {filters: 128, kernel: 1}]
  - *halve
  - branches:     # 5a
      - [conv: {filters: 256, kernel: 1}]
      - [conv: {filters: 160, kernel: 1}, conv: {filters: 320, padding: same}]
      - [conv: {filters: 32, kernel: 1}, conv: {filters: 128, kernel: 5, padding: same}]
      - [*pool, conv: {filters: 128, kernel: 1}]
  - branches:     # 5b
      - [conv: {filters: 384, kernel: 1}]
      - [conv: {filters: 192, kernel: 1}, conv: {filters: 384, padding: same}]
      - [conv: {filters: 48, kernel: 1}, conv: {filters: 128, kernel: 5, padding: same}]
      - [*pool, conv: {filters: 128, kernel: 1}]
  - global_pool: avg
  - dropout: 0.4
  - output: softmax

train:
  epochs: 30
  init: he                            # without batch norm, smaller first weights let the signal fade
  lr: 0.0002

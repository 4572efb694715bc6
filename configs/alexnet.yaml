# AlexNet (Krizhevsky and others, 2012) as torchvision has it: one tower, and no local response normalisation.
data:
  path: ../data/imagenette/train      # see imagenette.yaml, or use --set data.path=FOLDER
  size: 224
  resize: crop

augment: {flip: horizontal, zoom: 0.2, shift: 0.1}

model:
  - conv: {filters: 64, kernel: 11, stride: 4, padding: 2}
  - pool: {size: 3, stride: 2}        # the windows overlap
  - conv: {filters: 192, kernel: 5, padding: same}
  - pool: {size: 3, stride: 2}
  - conv: {filters: 384, padding: same}
  - conv: {filters: 256, padding: same}
  - conv: {filters: 256, padding: same}
  - pool: {size: 3, stride: 2}
  - flatten
  - repeat:                           # 96% of the parameters are in these two
      times: 2
      layers: [dropout: 0.5, dense: 4096]
  - output: softmax

train:
  epochs: 30
  init: he                            # without batch norm, smaller first weights let the signal fade
  lr: 0.0002

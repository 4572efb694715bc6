# VGG-16 (Simonyan and Zisserman, 2014): only 3x3 filters. The maps halve as the channels double.
data:
  path: ../data/imagenette/train      # see imagenette.yaml, or use --set data.path=FOLDER
  size: 224
  resize: crop

augment: {flip: horizontal, zoom: 0.2, shift: 0.1}

model:
  - repeat: {times: 2, layers: [conv: {filters: 64, padding: same}]}
  - pool: max
  - repeat: {times: 2, layers: [conv: {filters: 128, padding: same}]}
  - pool: max
  - repeat: {times: 3, layers: [conv: {filters: 256, padding: same}]}
  - pool: max
  - repeat: {times: 3, layers: [conv: {filters: 512, padding: same}]}
  - pool: max
  - repeat: {times: 3, layers: [conv: {filters: 512, padding: same}]}
  - pool: max
  - flatten
  - repeat: {times: 2, layers: [dense: 4096, dropout: 0.5]}
  - output: softmax

train:
  epochs: 30
  batch_size: 32
  init: he                            # without batch norm, smaller first weights let the signal fade
  lr: 0.0001

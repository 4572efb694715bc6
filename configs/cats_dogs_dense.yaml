# cats_dogs.yaml without convolutions, for comparison: more weights, and a far lower score.
data:
  path: ../data/cats_dogs
  size: 64

augment:
  flip: horizontal
  rotate: 10
  zoom: 0.1
  shear: 5

model:
  - flatten                   # 12,288 numbers, with no notion of which are neighbours
  - dense: 128
  - dense: 64
  - output: softmax

train:
  epochs: 10
  batch_size: 32
  lr: 3e-4

# The classic first network: three blocks of convolution and pooling, then two dense layers.
# docs/tutorial.md says where to get the photos, and walks through every line.
data:
  path: ../data/cats_dogs     # holds training_set/ and test_set/, each with cats/ and dogs/
  size: 64
  val: 0.05                   # of the training photos: these pick the best epoch

augment:
  flip: horizontal
  rotate: 10                  # degrees
  zoom: 0.1
  shear: 5

model:
  - conv: 32                  # 32 filters of 3x3, then ReLU
  - pool: max                 # halves the height and the width
  - conv: 64
  - pool: max
  - conv: 128
  - pool: max
  - flatten
  - dense: 128
  - output: softmax

train:
  epochs: 10
  batch_size: 32
  optimizer: adam
  lr: 1e-3
  warmup: 0.03

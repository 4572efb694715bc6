# The 1,797 handwritten digits that ship in scikit-learn: nothing to download, and seconds to train.
data:
  path: digits
  size: 8
  color: gray
  val: 0.1          # picks the best epoch
  test: 0.2         # grades it

augment:
  rotate: 8         # handwriting slants; a flip would change the digit
  shift: 0.05

model:
  - conv: {filters: 32, padding: same, batchnorm: true}
  - conv: {filters: 64, padding: same, batchnorm: true}
  - pool: max
  - conv: {filters: 64, padding: same, batchnorm: true}
  - flatten
  - dropout: 0.2
  - output: softmax

train:
  epochs: 20
  label_smoothing: 0.1

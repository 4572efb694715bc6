# LeNet-5 (LeCun and others, 1998) in its textbook form: every map feeds every filter, and the output is a softmax.
data:
  path: mnist                 # downloaded on first use
  size: 32
  color: gray

model:
  - conv: {filters: 6, kernel: 5, activation: tanh}
  - pool: avg
  - conv: {filters: 16, kernel: 5, activation: tanh}
  - pool: avg
  - conv: {filters: 120, kernel: 5, activation: tanh}     # as large as its input, so 1x1 is left
  - flatten
  - dense: {units: 84, activation: tanh}
  - output: softmax

train:
  epochs: 10

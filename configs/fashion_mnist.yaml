# Zalando's 70,000 grey pictures of clothes, downloaded on first use.
data:
  path: fashion-mnist
  size: 28
  color: gray
  val: 0.05

augment:
  flip: horizontal

model:
  - conv: {filters: 24, padding: same, batchnorm: true}
  - pool: max
  - conv: {filters: 48, padding: same, batchnorm: true}
  - pool: max
  - repeat:                   # the same layer twice, each with weights of its own
      times: 2
      layers:
        - conv: {filters: 96, padding: same, batchnorm: true}
  - pool: max
  - flatten
  - dropout: 0.2
  - output: softmax

train:
  epochs: 5
  batch_size: 256
  optimizer: muon
  label_smoothing: 0.1

# A net of two convolutions on Fashion-MNIST, for ten epochs.
steps: 4690
batch_size: 128
log_every: 469

data:
  name: fashion_mnist

model:
  name: cnn
  channels: [32, 64]
  hidden: [128]
  activation: relu
  dropout: 0.3

optimizer:
  name: adam
  learning_rate: 0.003
  weight_decay: 0.05
  schedule: cosine
  warmup: 100

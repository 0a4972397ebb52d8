# A 256-128-100 MLP on Fashion-MNIST, for ten epochs.
steps: 4690
batch_size: 128
log_every: 469

data:
  name: fashion_mnist

model:
  name: mlp
  hidden: [256, 128, 100]
  activation: relu

optimizer:
  name: adam
  learning_rate: 0.002
  weight_decay: 0.05
  schedule: cosine

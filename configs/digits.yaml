# An MLP on scikit-learn's bundled 8x8 digits. It needs no download.
seed: 0
steps: 2000
replicas: 1
batch_size: 64
log_every: 100

data:
  name: digits
  holdout: 0.2

model:
  name: mlp
  hidden: [128, 128]

optimizer:
  name: adam
  learning_rate: 0.01
  weight_decay: 0.1
  schedule: cosine

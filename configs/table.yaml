# An MLP on a table of your own: set data.path=FILE and data.label=COLUMN.
steps: 5000
batch_size: 128

data:
  name: file
  path: null
  label: null
  holdout: 0.2

model:
  name: mlp
  hidden: [128, 128]
  dropout: 0.2

optimizer:
  name: adam
  learning_rate: 0.002
  weight_decay: 0.1
  warmup: 200
  schedule: cosine

# A small table is soon overfitted, so keep the best model, and stop when none better comes.
eval:
  every: 100
  patience: 20

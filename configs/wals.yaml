# Factorises the digits' inked pixels. For a table of row, column and value, set data.path.
steps: 30
batch_size: all
log_every: 1

data:
  name: digits
  holdout: 0.1

model:
  name: wals
  rank: 8
  regularization: 1
  unobserved_weight: 0

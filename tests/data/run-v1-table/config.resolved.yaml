seed: 0
steps: 200
replicas: 1
processes: 1
batch_size: 64
log_every: 100
precision: float32
average: null
shard: false
hooks: []
python_path: []
data:
  name: file
  path: rows.csv
  test_path: null
  label: kind
  row: null
  column: null
  holdout: 0.2
  task: auto
  scale: true
  ignore: []
  categorical: []
  missing: null
  drop_unlabelled: false
  delimiter: null
  decimal: null
  encoding: null
  options: {}
model:
  name: mlp
  hidden:
  - 4
  channels:
  - 32
  - 64
  activation: gelu
  dropout: 0.2
  step: null
  options: {}
  k: 8
  starts: 1
  init: k-means++
  distance: euclidean
  covariance: full
  rank: 8
  regularization: null
  unobserved_weight: 0.0
  row_weights: null
  column_weights: null
  tolerance: 0.0001
optimizer:
  name: adam
  learning_rate: 0.002
  schedule: cosine
  warmup: 0
  momentum: 0.9
  weight_decay: 1.0
  clip_norm: null
  accumulate: 1
  loss_scale: null
  options: {}
init:
  checkpoint: null
  partial: false
  freeze: []
eval:
  every: 50
  metric: loss
  patience: 20
  keep_best: true
  batch_size: 512
checkpoint:
  every: 100
  keep: 3
cluster:
  coordinator: null
  process_id: null
  detect: false

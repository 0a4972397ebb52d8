# crc32: 898d89d2 (delete this line if you edit the file)
seed: 0
steps: 8
replicas: 1
processes: 1
batch_size: 8
log_every: 2
precision: float32
average: null
shard: false
hooks: []
python_path: []
data:
  name: file
  path: rows.npz
  test_path: null
  label: null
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
  max_gb: 16.0
  options: {}
model:
  name: mlp
  hidden: []
  channels:
  - 32
  - 64
  activation: gelu
  dropout: 0.0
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
  learning_rate: 0.01
  schedule: cosine
  warmup: 0
  momentum: 0.9
  weight_decay: 0.1
  clip_norm: null
  accumulate: 1
  loss_scale: null
  options: {}
init:
  checkpoint: null
  partial: false
  freeze: []
eval:
  every: null
  metric: loss
  patience: null
  keep_best: true
  batch_size: 512
checkpoint:
  every: 4
  keep: 3
cluster:
  coordinator: null
  process_id: null
  detect: false

# crc32: 9a762f88 (delete this line if you edit the file)
seed: 0
steps: 200
replicas: 1
processes: 1
batch_size: 128
log_every: 100
precision: float32
average: null
shard: false
tensor_parallel: 1
partition: {}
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
  stream: false
  classes: null
  scale: true
  features: auto
  ignore: []
  categorical: []
  numeric: []
  missing: null
  drop_unlabelled: false
  delimiter: null
  decimal: null
  encoding: null
  date_order: null
  columns: []
  sheet: null
  max_gb: 16.0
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
  warmup: 200
  momentum: 0.9
  weight_decay: 0.1
  decay_match: null
  clip_norm: null
  accumulate: 1
  shard_slots: false
  loss_scale: null
  options: {}
init:
  checkpoint: null
  partial: false
  rename: {}
  freeze: []
  freeze_statistics: false
  options: {}
lora:
  rank: 0
  alpha: null
  match: null
  freeze_rest: true
  axes: null
eval:
  every: 100
  metric: loss
  patience: 20
  keep_best: true
  at_start: false
  batch_size: 512
checkpoint:
  every: 100
  keep: 3
cluster:
  coordinator: null
  process_id: null
  detect: false
ps:
  workers: 0
  servers: 1
  max_staleness: 32
  processes: false
  scheduler: null
  tls_ca: null
  tls_cert: null
  tls_key: null

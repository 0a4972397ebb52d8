# crc32: 7194ecfb (delete this line if you edit the file)
seed: 0
steps: 3
replicas: 1
processes: 1
batch_size: 8
log_every: 1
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
  label: y
  row: null
  column: null
  holdout: 0.2
  task: auto
  stream: false
  classes: null
  scale: true
  features: plain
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
  name: tests.train.tuned:mixed
  hidden:
  - 128
  - 128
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
  name: sgd
  learning_rate: 0.02
  schedule: constant
  warmup: 0
  momentum: 0.9
  weight_decay: 0.0
  decay_match: null
  clip_norm: null
  accumulate: 1
  shard_slots: false
  loss_scale: null
  options: {}
init:
  checkpoint: base.safetensors
  partial: true
  rename: {}
  freeze: []
  freeze_statistics: false
  options: {}
lora:
  rank: 1
  alpha: 4.0
  match: null
  freeze_rest: true
  axes:
    nothing: oi
eval:
  every: null
  metric: loss
  patience: null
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

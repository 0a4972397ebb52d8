# LoRA on a language model: set model.pretrained=NAME_OR_FOLDER and data.path=FILE.
steps: 200
batch_size: 8
log_every: 10
precision: auto
memory: auto

data:
  path: null
  holdout: 0.1

model:
  name: language
  pretrained: null

# A rank of 0 trains the whole model.
lora:
  rank: 16

# Unless you set it, the learning rate is 0.001 under LoRA, and 0.00003 for the whole model.
optimizer:
  name: adam
  warmup: 5
  schedule: cosine
  clip_norm: 1.0

eval:
  at_start: true
  batch_size: 8

checkpoint:
  every: 100

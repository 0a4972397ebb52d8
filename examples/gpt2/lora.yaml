# jaxvars train examples/gpt2/lora.yaml data.options.path=my.txt --out runs/gpt2
steps: 100
batch_size: 4
log_every: 10
model:
  name: gpt2:pretrained
  options: {name: distilbert/distilgpt2}  # On the Hugging Face Hub, or a folder.
init:
  checkpoint: gpt2:folder
  options: {name: "${model.options.name}"}
  rename: gpt2:rename
data:
  name: text:batches
  stream: true
  task: sequence
  classes: 50257
  options: {path: my.txt, model: "${model.options.name}", length: 64}
lora: {rank: 8, alpha: 16, match: ["*/c_attn/weight", "*/c_fc/weight", "*/c_proj/weight"]}
quantize: null  # For fewer bits: int8, or {h: nf4}, which leaves the tables as floats.
optimizer: {learning_rate: 0.001, warmup: 10, clip_norm: 1.0}
eval: {at_start: true, batch_size: 4}
checkpoint: {every: 50, keep: 1}
# These rules apply with tensor_parallel=2 or more.
partition:
  "*/c_attn/weight": [null, model]
  "*/c_fc/weight": [null, model]
  "*/c_proj/weight": [model, null]

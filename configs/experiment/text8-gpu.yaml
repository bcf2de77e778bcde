# @package _global_
# A transformer of 38 million parameters, for about 7 epochs of text8 on one GPU.
# Not measured: it has not been run or tuned on a GPU.
defaults:
  - override /data: text8
  - override /model: transformer

model:
  layers: 8
  width: 512
  heads: 8
  context: 512
  dropout: 0.1
optimizer:
  lr: 0.01
  embedding_lr: 0.006
  other_lr: 0.004
  momentum: 0.95
  warmup_steps: 200
  weight_decay: 0.05
  embedding_weight_decay: 0.1
batch_size: 64
budget:
  steps: ${unless_timed:20000}
trainer:
  val_check_interval: 1000
  gradient_clip_val: 1.0

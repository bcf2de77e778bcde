# @package _global_
# A transformer for about 5 epochs of WikiText-103 on one GPU. The embedding table, which the head
# shares, holds 137 million of its 163 million parameters.
# Not measured: it has not been run or tuned on a GPU.
defaults:
  - override /data: wikitext-103
  - override /model: transformer

model:
  layers: 8
  width: 512
  heads: 8
  context: 512
  dropout: 0.1
  head:
    tied: true
optimizer:
  lr: 0.01
  embedding_lr: 0.006
  other_lr: 0.004
  epsilon: 1.0e-6
  momentum: 0.95
  warmup_steps: 200
  weight_decay: 0.05
  embedding_weight_decay: 0.05
batch_size: 64
budget:
  steps: ${unless_timed:16000}
trainer:
  val_check_interval: 1000
  gradient_clip_val: 1.0

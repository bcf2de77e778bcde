# @package _global_
# The loss of nanoGPT's CPU recipe, scored as it is: on disjoint blocks of 64 characters.
# A step of so small a net is mostly overhead, so it takes a few large ones at high learning rates.
defaults:
  - override /data: tinyshakespeare
  - override /model: transformer

model:
  layers: 1
  width: 32
  heads: 1
  mlp_ratio: 1
  context: 64
optimizer:
  lr: 0.1
  embedding_lr: 0.06
  other_lr: 0.35
  momentum: 0.6
  weight_decay: 0.0
  embedding_weight_decay: 0.1
  warmup_steps: 3
  decay_share: 0.55
batch_size: 80
budget:
  steps: ${unless_timed:35}
validation:
  stride: 64
sample_tokens: 100

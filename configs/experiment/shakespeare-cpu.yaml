# @package _global_
# A transformer that trains within the time of nanoGPT's CPU recipe.
defaults:
  - override /data: tinyshakespeare
  - override /model: transformer

model:
  width: 64
  heads: 2
batch_size: 6
budget:
  steps: ${unless_timed:1500}

# @package _global_
# A transformer that trains within the time of nanoGPT's CPU recipe.
defaults:
  - override /data: tinyshakespeare
  - override /model: transformer

batch_size: 32
budget:
  epochs: null
  steps: 1470

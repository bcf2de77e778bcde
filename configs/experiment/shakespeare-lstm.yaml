# @package _global_
# The best LSTM that trains in the time of nanoGPT's CPU recipe.
defaults:
  - override /data: tinyshakespeare
  - override /model: lstm

batch_size: 32
budget:
  epochs: null
  steps: 1100

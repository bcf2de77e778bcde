# @package _global_
# An LSTM that trains well within the time of nanoGPT's CPU recipe.
defaults:
  - override /data: tinyshakespeare
  - override /model: lstm

optimizer:
  embedding_lr: 0.01
  other_lr: 0.01
  epsilon: 1.0e-10
  embedding_weight_decay: 0.5
batch_size: 32
budget:
  steps: ${unless_timed:980} # two epochs

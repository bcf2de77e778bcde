# @package _global_
# A transformer that trains within the time of nanoGPT's CPU recipe.
defaults:
  - override /data: tinyshakespeare
  - override /model: transformer

model:
  ngram_dropout: 0.15
optimizer:
  embedding_weight_decay: 0.5
batch_size: 8
budget:
  epochs: null
  steps: 1470

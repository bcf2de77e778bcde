# @package _global_
# The one-epoch perplexity of PyTorch's word_language_model example, from under half an epoch.
defaults:
  - override /data: wikitext-2
  - override /model: lstm

model:
  width: 64
  hidden: 128
  context: 32
  head:
    tied: true
optimizer:
  lr: 0.025
  embedding_lr: 0.04
  other_lr: 0.01
  momentum: 0.8
  epsilon: 1.0e-4
  weight_decay: 0.0
  embedding_weight_decay: 0.1
batch_size: 64
budget:
  epochs: null
  steps: 400
sample_tokens: 100

# @package _global_
# The one-epoch perplexity of PyTorch's word_language_model example, from a third of an epoch.
defaults:
  - override /data: wikitext-2
  - override /model: lstm

model:
  width: 64
  hidden: 128
  context: 16
  head:
    tied: true
optimizer:
  lr: 0.035
  embedding_lr: 0.035
  other_lr: 0.05
  momentum: 0.8
  epsilon: 2.0e-4
  weight_decay: 0.0
  embedding_weight_decay: 0.12
batch_size: 128
budget:
  steps: ${unless_timed:330}
sample_tokens: 100

# @package _global_
# An LSTM that trains in half of one epoch of PyTorch's word_language_model example.
defaults:
  - override /data: wikitext-2
  - override /model: lstm

model:
  width: 128
  hidden: 256
  context: 48
  dropout: 0.0
  input_dropout: 0.15
  embedding_dropout: 0.03
  head:
    tied: true
    dropout: 0.15
optimizer:
  lr: 0.02
  embedding_lr: 0.02
  other_lr: 0.01
  epsilon: 3.0e-5
  weight_decay: 0.03
  embedding_weight_decay: 0.06
batch_size: 96
budget:
  steps: ${unless_timed:2718}

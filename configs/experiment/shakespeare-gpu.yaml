# @package _global_
# nanoGPT's GPU recipe, scored as it is: on disjoint blocks of 256 characters.
# Not measured: it has not been run or tuned on a GPU.
defaults:
  - override /data: tinyshakespeare
  - override /model: transformer

model:
  layers: 4
  width: 256
  heads: 4
  context: 256
  dropout: 0.1
  attention_dropout: 0.1
optimizer:
  weight_decay: 0.2
  embedding_weight_decay: 1.0
  average: 0.95
batch_size: 64
budget:
  steps: ${unless_timed:480}
trainer:
  val_check_interval: 120
validation:
  stride: 256
sample_tokens: 100

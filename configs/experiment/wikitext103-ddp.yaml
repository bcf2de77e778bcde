# @package _global_
# wikitext103-gpu with twice the layers, for about 15 epochs on 4 to 16 GPUs.
# Not measured: it has not been run or tuned on a GPU.
defaults:
  - wikitext103-gpu
  - override /trainer: ddp
  - _self_

model:
  layers: 16
  dropout: 0.15
batch_size: 256 # over all GPUs
budget:
  steps: ${unless_timed:12000}

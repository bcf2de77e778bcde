# @package _global_
# The default transformer, for two epochs.
batch_size: 24
budget:
  epochs: 2
  steps: 2000
trainer:
  val_check_interval: 0.5

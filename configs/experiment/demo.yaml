# @package _global_
# Two epochs of a narrow transformer (see for_model/), in about a minute.
batch_size: 24
budget:
  epochs: 2
  steps: 2000
trainer:
  val_check_interval: 0.5

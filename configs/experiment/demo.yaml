# @package _global_
# A minute or two of training. The transformer has its own width and length, in for_model/.
batch_size: 24
budget:
  epochs: ${unless_timed:2}
  steps: ${unless_timed:2000}
trainer:
  val_check_interval: 0.5

# @package _global_
# Its sizes, for model=transformer and model=lstm, are in for_model/.
# Overfitting is the limit here, not speed.
# Not measured: it has not been run or tuned on a GPU.
defaults:
  - override /data: wikitext-2

model:
  head:
    tied: true
    cutoffs: []
optimizer:
  epsilon: 1.0e-6
  embedding_lr: 0.006
  other_lr: 0.004
  momentum: 0.95
  warmup_steps: 100
  average: 0.999
trainer:
  gradient_clip_val: 1.0

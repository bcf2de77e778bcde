# @package _global_
model:
  layers: 2
  width: 96
  heads: 3
  context: 64
budget:
  epochs: 3
  steps: null

batch_size: 6
budget:
  steps: ${unless_timed:850}
model:
  width: 64
  heads: 2

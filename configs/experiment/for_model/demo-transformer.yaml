batch_size: 6
budget:
  steps: 850
model:
  width: 64
  heads: 2

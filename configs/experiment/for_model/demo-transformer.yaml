batch_size: 6
model:
  width: 64
  heads: 2

model:
  width: 64
  heads: 2

model:
  bias: false

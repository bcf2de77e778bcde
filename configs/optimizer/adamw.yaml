defaults:
  - muon

kind: adamw
lr: 0.003

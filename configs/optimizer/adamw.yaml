defaults:
  - muon

kind: adamw
lr: auto # 0.003

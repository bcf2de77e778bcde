defaults:
  - default

accelerator: gpu

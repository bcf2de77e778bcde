defaults:
  - default

strategy: ddp
devices: auto # what torchrun or SLURM started, else every GPU
num_nodes: auto

accelerator: auto # a CUDA GPU if there is one
devices: 1
num_nodes: 1
strategy: auto
precision: auto # bf16-mixed on a GPU, 16-mixed on an older one, 32-true on CPU
max_epochs: null
max_steps: null
val_check_interval: null # each epoch; or a number of optimizer steps; or a share of an epoch
accumulate_grad_batches: 1
gradient_clip_val: null
enable_progress_bar: true
detect_anomaly: false
profiler: null

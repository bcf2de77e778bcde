accelerator: auto # a CUDA GPU if there is one
devices: 1
num_nodes: 1
strategy: auto
# bf16-mixed on a GPU, 16-mixed on an older one, and 32-true on CPU. With budget.minutes, a CPU
# takes bf16-mixed if that is faster. Fine-tuning takes 32-true everywhere.
precision: auto
max_epochs: null
max_steps: null
val_check_interval: auto # usually each epoch; or a number of optimizer steps, or a share of an epoch
accumulate_grad_batches: 1
gradient_clip_val: null
enable_progress_bar: true
detect_anomaly: false
profiler: null
# null is Lightning's default. ++trainer.NAME=VALUE reaches any other argument of its Trainer.
max_time: null # DD:HH:MM:SS
limit_train_batches: null
limit_val_batches: null
check_val_every_n_epoch: null
log_every_n_steps: null
deterministic: null
fast_dev_run: null

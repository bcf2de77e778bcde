data:
  name: custom
  path: prose.txt
  validation: null
  test: null
  split:
  - 0.8
  - 0.1
  - 0.1
  split_by: contiguous
  separator: null
  column: null
  encoding: null
  dataset: null
  configuration: null
  revision: null
  shuffle: false
  delimiter: null
  header_row: null
  sheet: null
tokenizer:
  kind: word
  min_count: 1
  vocab_size: null
  name: null
model:
  _target_: heldout.nets.lstm.LSTM
  layers: 1
  width: 8
  hidden: 8
  context: 8
  ngram_rows: 16
  dropout: 0.0
  input_dropout: 0.0
  embedding_dropout: 0.0
  weight_dropout: 0.0
  head:
    tied: false
    cutoffs:
    - 4
    - 12
    dropout: 0.0
optimizer:
  kind: muon
  lr: 0.02
  embedding_lr: 0.015
  other_lr: 0.02
  momentum: 0.9
  beta2: 0.99
  epsilon: 1.0e-05
  weight_decay: 0.05
  embedding_weight_decay: 0.3
  warmup_steps: 10
  decay_share: 0.7
  average: 0.0
  activation_penalty: 0.0
  temporal_penalty: 0.0
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: auto
  max_epochs: null
  max_steps: null
  val_check_interval: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  enable_progress_bar: true
  detect_anomaly: false
  profiler: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  check_val_every_n_epoch: null
  log_every_n_steps: null
  deterministic: null
  fast_dev_run: null
budget:
  epochs: 2
  steps: 4500
  minutes: null
  ends: null
  by_steps: false
validation:
  window: null
  stride: null
  max_tokens: 1000000
early_stopping:
  patience: null
  min_delta: 0.0
batch_size: 4
seed: 0
out: lstm
resume: false
init_from: null
trust_code: false
compile: false
checkpoint_seconds: 60
sample_tokens: 5
scheduler:
  kind: linear
callbacks: {}
logger: null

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
tokenizer:
  kind: char
  min_count: 1
  vocab_size: null
model:
  _target_: heldout.nets.lstm.LSTM
  layers: 1
  width: 8
  hidden: 8
  context: 16
  ngram_rows: 16
  dropout: 0.2
  input_dropout: 0.0
  embedding_dropout: 0
  weight_dropout: 0.0
  head:
    tied: false
    cutoffs:
    - 512
    - 1000
    - 2000
    - 4000
    - 8000
    - 16000
    - 24000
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
  average: 0.8
  activation_penalty: 0.0
  temporal_penalty: 0.0
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: auto
  max_epochs: null
  max_steps: 30
  val_check_interval: 4
  accumulate_grad_batches: 2
  gradient_clip_val: null
  enable_progress_bar: true
  detect_anomaly: false
  profiler: null
budget:
  epochs: 4
  steps: 12
validation:
  window: null
  stride: null
  max_tokens: 1000000
early_stopping:
  patience: null
  min_delta: 0.0
batch_size: 3
seed: 0
out: unbroken
resume: false
init_from: null
trust_code: false
compile: false
checkpoint_seconds: 60
sample_tokens: 5
logger: null

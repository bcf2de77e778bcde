data:
  name: custom
  path: prose.txt
  validation: null
  test: null
  split:
  - 0.9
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
  dropout: 0.1
  input_dropout: 0.0
  embedding_dropout: 0.0
  weight_dropout: 0.0
  head:
    tied: false
    cutoffs: []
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
scheduler:
  kind: linear
trainer:
  max_epochs: -1
  max_steps: 30
  min_epochs: 0
  min_steps: null
  val_check_interval: 1.0
  precision: 32-true
  check_val_every_n_epoch: 1
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  limit_train_batches: 1.0
  limit_val_batches: 1.0
  overfit_batches: 0.0
validation:
  window: null
  stride: null
  max_tokens: null
batch_size: 4
seed: 0
callbacks:
  Save:
    _target_: __main__.Save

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
  _target_: heldout.models.mixture.MixtureModel
seed: 0

model:
  ngram_rows: 0
  embedding_dropout: 0.1
  layers: 2
  width: 400
  hidden: 1152
  context: 70
  dropout: 0.25
  input_dropout: 0.5
  weight_dropout: 0.5
  head:
    dropout: 0.3
optimizer:
  lr: 0.01
  weight_decay: 0.1
  embedding_weight_decay: 0.2
  activation_penalty: 0.05
  temporal_penalty: 0.05
batch_size: 128
budget:
  steps: ${unless_timed:9000}

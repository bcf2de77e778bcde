model:
  ngram_rows: 0
  embedding_dropout: 0.1
  layers: 6
  width: 384
  heads: 6
  mlp_ratio: 4
  context: 512
  dropout: 0.2
  input_dropout: 0.3
  attention_dropout: 0.2
  head:
    dropout: 0.2
optimizer:
  lr: 0.01
  weight_decay: 0.3
  embedding_weight_decay: 0.3
batch_size: 32
budget:
  steps: ${unless_timed:5000}

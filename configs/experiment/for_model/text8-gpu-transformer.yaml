model:
  mlp_ratio: 4
  input_dropout: 0.0
  ngram_dropout: 0.0
  head:
    dropout: 0.0
    cutoffs: []

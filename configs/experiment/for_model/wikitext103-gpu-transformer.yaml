model:
  mlp_ratio: 4
  input_dropout: 0.0
  embedding_dropout: 0.0
  ngram_rows: 0
  head:
    dropout: 0.0
    cutoffs: [4000, 20000, 60000, 140000]

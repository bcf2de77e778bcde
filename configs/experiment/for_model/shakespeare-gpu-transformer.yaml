model:
  ngram_rows: 8192
  ngram_dropout: 0.3
  input_dropout: 0.0
  head:
    dropout: 0.0

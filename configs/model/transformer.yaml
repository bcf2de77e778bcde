_target_: heldout.nets.transformer.Transformer
layers: 3
width: 128
heads: 4
mlp_ratio: 3
context: 128
ngram_rows: 0
dropout: 0.0
embedding_dropout: 0.0
head:
  tied: false
  cutoffs: [1000, 2000, 4000, 8000, 16000]
  dropout: 0.0

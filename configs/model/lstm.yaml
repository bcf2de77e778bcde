_target_: heldout.nets.lstm.LSTM
layers: 1
width: 128
hidden: 320
context: 64
ngram_rows: 0
dropout: 0.0
input_dropout: 0.0
embedding_dropout: 0.0
weight_dropout: 0.0
head:
  tied: false
  cutoffs: [1000, 2000, 4000, 8000, 16000]
  dropout: 0.0

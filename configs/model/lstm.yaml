_target_: heldout.nets.lstm.LSTM
layers: 1
width: 96
hidden: 256
context: 64
ngram_rows: auto
dropout: 0.0
input_dropout: 0.0
embedding_dropout: 0.0
weight_dropout: 0.0
head:
  tied: false
  cutoffs: [512, 1000, 2000, 4000, 8000, 16000, 24000]
  dropout: 0.0

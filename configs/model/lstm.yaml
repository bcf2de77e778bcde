# The comments give what `auto` is, unless a short text or a time budget calls for another size.
# Dropout follows from the number of epochs.
_target_: heldout.nets.lstm.LSTM
layers: auto # 1
width: auto # 96
hidden: auto # 256
context: auto # 64
ngram_rows: auto
dropout: auto
input_dropout: auto
embedding_dropout: auto
weight_dropout: 0.0
head:
  tied: auto # false
  bias: true
  cutoffs: auto # [512, 1000, 2000, 4000, 8000, 16000, 24000]
  dropout: auto
  pointer: auto

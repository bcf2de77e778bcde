# The comments give what `auto` is, unless a short text or a time budget calls for another size.
# Dropout follows from the number of epochs.
_target_: heldout.nets.transformer.Transformer
layers: auto # 2
width: auto # 96
heads: auto # 3
mlp_ratio: 3
context: auto # 256
ngram_rows: auto
word_rows: auto
token_shift: true
dropout: auto
input_dropout: auto
ngram_dropout: auto
embedding_dropout: auto
attention_dropout: 0.0 # on a CPU it turns off the fused kernel
head:
  tied: auto # false
  bias: true
  cutoffs: auto # [512, 1000, 2000, 4000, 8000, 16000, 24000]
  dropout: auto
  pointer: auto # lets the head copy a token from the window

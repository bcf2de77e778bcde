_target_: heldout.nets.transformer.Transformer
layers: 2
width: 96
heads: 3
mlp_ratio: 3
context: 256
ngram_rows: auto
word_rows: auto
dropout: 0.0
input_dropout: 0.0
ngram_dropout: 0.0
embedding_dropout: 0.0
attention_dropout: 0.0 # on a CPU it turns off the fused kernel
head:
  tied: false
  cutoffs: [512, 1000, 2000, 4000, 8000, 16000, 24000]
  dropout: 0.0
  pointer: auto # lets the head copy a token from the window

# The comments give what `auto` is, unless a short text or a time budget calls for another size.
# Dropout follows from the number of epochs.
_target_: heldout.nets.llama.Llama
layers: auto # 2
width: auto # 96
heads: auto # 3
mlp_ratio: 2.67
context: auto # 256
kv_heads: null # fewer than `heads` gives grouped-query attention
positions: rope # or learned, none
rope_base: 10000
norm: rms # or layer
post_norm: false
qk_norm: false
dropout: auto
attention_dropout: 0.0 # on a CPU it turns off the fused kernel
head: # a plain softmax
  tied: false
  bias: false
  cutoffs: []
  dropout: 0.0
  pointer: false

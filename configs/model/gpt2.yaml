# The comments give what `auto` is, unless a short text or a time budget calls for another size.
# Dropout follows from the number of epochs.
_target_: heldout.nets.gpt2.GPT2
layers: auto # 2
width: auto # 96
heads: auto # 3
mlp_ratio: 4
context: auto # 256
kv_heads: null # fewer than `heads` gives grouped-query attention
positions: learned # or rope, none
rope_base: 10000
norm: layer # or rms
post_norm: false
qk_norm: false
bias: true # in the linear layers and the LayerNorms
dropout: auto
attention_dropout: 0.0 # on a CPU it turns off the fused kernel
head: # a plain softmax
  tied: true
  bias: false
  cutoffs: []
  dropout: 0.0
  pointer: false

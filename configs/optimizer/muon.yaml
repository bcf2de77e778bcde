# The comments give what `auto` is for a transformer on characters that trains for a short time.
kind: muon
lr: auto # 0.02, the peak learning rate of the matrices inside the net
embedding_lr: auto # 0.015, that of embeddings and the head's table, by AdamW
other_lr: auto # 0.02, that of biases and gains, by AdamW
momentum: 0.9
beta2: 0.99
epsilon: auto # 1e-5
weight_decay: auto # 0.05
embedding_weight_decay: auto # 0.3

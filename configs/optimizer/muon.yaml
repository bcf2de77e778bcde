kind: muon
lr: 0.02 # the peak learning rate of the matrices inside the net
embedding_lr: 0.015 # that of embeddings and the head's table, by AdamW
other_lr: 0.02 # that of biases and gains, by AdamW
momentum: 0.9
beta2: 0.99
epsilon: 1.0e-5
weight_decay: 0.05
embedding_weight_decay: 0.3

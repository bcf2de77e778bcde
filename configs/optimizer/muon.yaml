kind: muon
lr: 0.02 # the matrices inside the net
embedding_lr: 0.015 # embeddings and the head's table, by AdamW
other_lr: 0.02 # biases and gains, by AdamW
momentum: 0.9
beta2: 0.99
epsilon: 1.0e-5
weight_decay: 0.05
embedding_weight_decay: 0.3
warmup_steps: 10
decay_share: 0.7 # the rates fall linearly to zero over this last share of training
average: 0.0 # score and save a running average of the weights, such as 0.999
activation_penalty: 0.0
temporal_penalty: 0.0

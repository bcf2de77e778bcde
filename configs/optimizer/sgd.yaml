# Any torch.optim class is named like this, with its constructor's arguments.
_target_: torch.optim.SGD
lr: 0.1
momentum: 0.9
nesterov: false
weight_decay: 0.0
# Optional, for any class. null leaves those parameters with the settings above.
embedding_lr: null
embedding_weight_decay: null
other_lr: null
other_weight_decay: null

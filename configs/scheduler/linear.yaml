kind: linear # after the warm-up a plateau, then a straight fall to zero over optimizer.decay_share

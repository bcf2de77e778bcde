kind: constant # the peak, from the end of the warm-up on

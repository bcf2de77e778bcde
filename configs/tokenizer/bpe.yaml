kind: bpe
min_count: 2
vocab_size: 2048

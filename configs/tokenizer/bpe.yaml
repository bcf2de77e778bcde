kind: bpe
min_count: 2
vocab_size: 2048
pattern: qwen35 # where a text is split before merging; llama.cpp has this pattern, and not null's

kind: bpe
min_count: 2
vocab_size: 2048
pattern: null # gpt2 splits a text as GPT-2 and llama.cpp do; for_model/ sets it for llama and gpt2

pattern: gpt2 # so that `export --format gguf` gives the same tokens

"""Character, word, BPE and pretrained tokenizers, and the learning of their vocabularies."""

"""Reading text, named corpora, splits, tokenizers and the token cache."""

defaults:
  - override /tokenizer: word

name: wikitext-2

# @package _global_
defaults:
  - override /tokenizer: word

data:
  name: wikitext-103

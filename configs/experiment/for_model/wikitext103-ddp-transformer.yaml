defaults:
  - wikitext103-gpu-transformer

model:
  ngram_rows: 32768
  word_rows: 0
  head:
    pointer: false

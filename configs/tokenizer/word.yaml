kind: word
min_count: 1 # rarer words become <unk>
vocab_size: null # with <unk> and <eos>

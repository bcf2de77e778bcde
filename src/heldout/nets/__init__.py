"""The torch modules. Only pretrained.py needs `transformers` too.

A `Net` is a backbone, which maps token ids to hidden vectors. A `Network` is a net with its output
head. models/neural.py adds a tokenizer to it, to score and sample. For a new architecture, subclass
`Net` (docs/architectures.md).
"""

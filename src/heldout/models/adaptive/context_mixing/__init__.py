"""Context mixing, as in the PAQ compressors, for the dynamic evaluation of character models.

A token is spelled as a few binary decisions (token_tree.py). For each decision, counts.py says what
happened before in each of many contexts (contexts.py). Two small networks (networks.py) turn those
counts and the nets' predictions into one probability. A run saves the counts of its training text
(context_model.py), and mixer.py goes on from them as it reads a new text.
"""

"""Training with Lightning. These files work under any Trainer: start with module.py.

`heldout train` is in jobs/.
"""

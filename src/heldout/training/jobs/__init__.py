"""`heldout train` and `heldout mix`. Start with train.py."""

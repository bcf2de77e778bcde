"""`heldout compare`. Begin with compare.py, which goes from folders to verdicts."""

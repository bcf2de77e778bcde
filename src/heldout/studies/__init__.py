"""`heldout study`: tunes a baseline and each change equally, trains fresh seeds, and compares them.

design.py says what a study consists of. runner.py makes its runs, on the grid of tuning.py.
results.py compares the final runs, and findings.py puts the outcome into sentences.
"""

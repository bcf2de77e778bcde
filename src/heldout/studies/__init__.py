"""`heldout study`: tunes a baseline and each change equally, trains fresh seeds, and compares them.

design.py turns the arguments into overrides, and checks.py refuses those that cannot give a
verdict. ladder.py adds those that follow from a size. runner.py launches them, on the grid of
tuning.py. results.py calls `compare`.
"""

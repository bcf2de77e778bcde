"""`heldout study`: tunes a baseline and each change equally, trains fresh seeds, and compares them.

design.py turns the arguments into overrides, and checks.py refuses those that cannot give a
verdict. runner.py launches them, on the grid of tuning.py, and results.py calls `compare`.
ladder.py adds growing sizes. attempts.py is `heldout try`, whose rule is in sequential.py.
"""

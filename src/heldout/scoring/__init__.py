"""Windows, the scorer, scores and statistics. NumPy only."""

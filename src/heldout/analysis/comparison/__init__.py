"""`heldout compare`: which runs to set side by side, and what their differences show."""

"""Exact resuming from a checkpoint. No other package touches Lightning's loop internals."""

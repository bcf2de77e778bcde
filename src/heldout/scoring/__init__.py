"""Sliding-window scoring, the metrics computed from it, and their intervals. It needs no torch."""

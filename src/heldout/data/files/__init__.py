"""Finds files and turns their bytes into text."""

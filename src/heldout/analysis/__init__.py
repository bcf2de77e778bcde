"""Evaluates, compares, reports on and exports saved runs."""

"""Automatic choices of size, regularisation and length, for a text and a time budget."""

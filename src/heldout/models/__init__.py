"""Implementations of `LanguageModel`: neural, n-gram and pretrained."""

"""Models for scoring and sampling: neural, n-gram, mixture, pretrained and adaptive.

Each implements `LanguageModel` in scoring/model.py. The architectures themselves are in nets/.
"""

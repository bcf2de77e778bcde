"""Dynamic evaluation (`--adapt`): a model learns from the text that it has already scored."""

"""heldout's own callbacks. `RunWriter` is public, and the rest belong to `heldout train`."""

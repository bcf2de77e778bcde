"""Training. Lightning is imported here and nowhere else, and only when a net is trained."""

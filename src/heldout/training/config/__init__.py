"""The settings of a job: their types, their defaults, and the one place where they are resolved."""

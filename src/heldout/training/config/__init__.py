"""The settings of a job: their types, defaults and precedence. Start with resolve.py."""

"""The command line: argument parsing, the Hydra application, and printing."""

"""The command line: arguments and printing. Hydra is imported here and nowhere else."""

"""Training on several ranks: launchers, SLURM, the process group and collective operations."""

"""Where a job runs: its launcher, its hardware, its ranks and the state of its process."""

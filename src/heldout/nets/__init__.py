"""Networks and output heads. They need torch and nothing else."""

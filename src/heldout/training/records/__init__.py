"""What a fit records of itself, under the command and under a user's own Trainer alike."""

"""The run folder, and the record of how its model came about."""

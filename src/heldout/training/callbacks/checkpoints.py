# TEMPORARY: for jobs/neural.py
# ruff: noqa
from heldout.training.job_callbacks import CheckpointSaver

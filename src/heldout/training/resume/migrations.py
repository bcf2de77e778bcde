# TEMPORARY: for jobs/neural.py
# ruff: noqa
def upgrade_checkpoint(checkpoint, *_):
    return checkpoint

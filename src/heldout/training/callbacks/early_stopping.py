# TEMPORARY: for jobs/neural.py
# ruff: noqa
from heldout.training import job_callbacks


def EarlyStoppingByHistory(settings, recorder):
    return job_callbacks.EarlyStoppingByHistory(
        recorder, settings.patience or 10**9, settings.min_delta
    )

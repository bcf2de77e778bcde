# TEMPORARY: for jobs/neural.py
# ruff: noqa
from lightning import Callback as SourceEpochs

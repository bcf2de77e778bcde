# MOVED
# ruff: noqa
from heldout.studies.design import DIVERGED as DIVERGED
from heldout.studies.design import StudyJob as StudyJob

# MOVED
# ruff: noqa
from heldout.training.process_group import ProcessGroup as ProcessGroup
from heldout.training.process_group import cluster_environment as cluster_environment

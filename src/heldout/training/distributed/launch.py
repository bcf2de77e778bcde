# MOVED
# ruff: noqa
from heldout.training.launch import Topology as Topology
from heldout.training.launch import global_rank as global_rank
from heldout.training.launch import is_child as is_child
from heldout.training.launch import launcher as launcher


def plan_topology(trainer, gpus):  # TEMPORARY: for hardware.py
    from heldout.training import launch

    return launch.plan_topology(trainer.devices, trainer.num_nodes, gpus)

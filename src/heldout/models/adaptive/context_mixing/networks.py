# MOVED
# ruff: noqa
from heldout.models.adaptive.context_mixer import learning_on_cpu as learning_on_cpu
from heldout.models.adaptive.context_mixer import count_features as count_features
from heldout.models.adaptive.context_mixer import CountNet as CountNet
from heldout.models.adaptive.context_mixer import LogitMixer as LogitMixer

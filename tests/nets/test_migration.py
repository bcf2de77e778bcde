"""Models stored in format versions 1 and 2 keep their architecture and their weights."""

import pytest
import torch
from support import shaken
from torch import nn

from heldout import HeldoutError, Net, Network, Transformer
from heldout.models.neural import build_network
from heldout.runs.migrations.model import (
    accept_stored_names,
    stored_end_ids,
    upgrade_description,
    upgrade_model_section,
)
from heldout.support.importing import class_path

HEAD = {"tied": False, "cutoffs": [], "dropout": 0.0}


class Explicit(Transformer):
    def __init__(self, vocab_size: int, width: int = 12):
        super().__init__(vocab_size, 1, width)


class Keywords(Transformer):
    def __init__(self, vocab_size: int, **settings):
        super().__init__(vocab_size, context=8, **settings)


class Around(Net):
    def __init__(self, vocab_size: int, width: int):
        super().__init__()
        self.inner, self.value = Transformer(vocab_size, width=width), nn.Linear(width, width)
        self.width, self.context, self.embedding = width, self.inner.context, self.inner.embedding


def stored(net):
    fields = {"vocab_size": 20, "arguments": {"width": 12}, "head": HEAD}
    return {"kind": "neural", "class": class_path(net), **fields}


@pytest.mark.parametrize(
    ("net", "context"), [(Transformer, 64), (Explicit, 64), (Keywords, 8), (Around, 64)]
)
def test_a_net_keeps_the_defaults_that_it_relied_on(net, context):
    described = upgrade_description(stored(net))
    section = upgrade_model_section({"_target_": class_path(net), "width": 12})
    loaded = build_network(described, trust_code=True)
    saved_again = build_network(described | loaded.description(), trust_code=True)
    for network in loaded, saved_again, Network(section.pop("_target_"), 20, **section):
        assert network.net.context == context
        assert (network.net.embedding.words, network.head.pointer) == (None, None)
        assert network.head_settings.cutoffs == []
    assert Network(net, 20, width=12).net.embedding.words is not None


def test_upgrading_reaches_a_mixtures_members_and_changes_nothing_twice():
    members = [
        {"name": "net", "model": stored(Explicit)},
        {"name": "n", "model": {"kind": "ngram"}},
    ]
    upgraded = upgrade_description({"kind": "mixture", "members": members})
    assert upgraded["members"][0]["model"] == upgrade_description(stored(Explicit))
    assert upgraded["members"][0] != members[0]
    assert upgrade_description(upgraded) == upgraded


def test_a_stock_part_that_was_named_by_its_module_still_needs_no_trust():
    described = stored(Transformer)
    described["arguments"]["mlp"] = {"_target_": "heldout.nets.parts.MLP", "mlp_ratio": 1}
    network = build_network(upgrade_description(described), trust_code=False)
    assert network.net.blocks[0].mlp.up.out_features == 12


def test_other_defaults_cannot_bring_in_a_part_that_needs_trust():
    described = upgrade_description(stored(Transformer))
    described["arguments"]["transformer_defaults"] = {"mlp": {"_target_": "torch.nn.Identity"}}
    with pytest.raises(HeldoutError, match="transformer_defaults"):
        build_network(described, trust_code=False)


def test_only_the_weights_of_a_transformers_blocks_are_renamed():
    saved, loaded = shaken(Network(Around, 20, width=12)), Network(Around, 20, width=12)
    names = {"_norm": "_mix", "attention.out": "attention_out", "attention.": ""}
    names |= {"mlp.up": "mlp_in", "mlp.down": "mlp_out"}
    weights = saved.state_dict()
    for new, old in names.items():
        weights = {name.replace(new, old): each for name, each in weights.items()}
    assert {"net.value.weight", "net.inner.blocks.1.value.weight"} <= weights.keys()
    accept_stored_names(loaded)
    loaded.load_weights(weights)
    assert all(map(torch.equal, loaded.parameters(), saved.parameters()))


def test_end_tokens_come_from_the_base_models_configuration():
    section = {"config": '{"eos_token_id": [2, 7], "text_config": {"eos_token_id": 3}}'}
    assert stored_end_ids(section, special_ids={1, 2, 3}) == (2, 3)

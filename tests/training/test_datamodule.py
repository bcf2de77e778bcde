"""`TextDataModule` under a LightningModule that knows nothing of heldout."""

import re
import sys
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import finish, own_trainer, parts, prose

import heldout
from heldout.scoring.scorer import plan_spans
from heldout.training.batches import shard_spans


@pytest.fixture(autouse=True)
def short_text():
    Path("short.txt").write_text(prose(30))


class Bigram(lightning.LightningModule):
    def __init__(self, vocab_size):
        super().__init__()
        self.table = torch.nn.Embedding(vocab_size, vocab_size)

    def loss(self, batch):
        assert batch.inputs.device == batch.targets.device == self.device
        logits = self.table(batch.inputs)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets.view(-1))

    def training_step(self, batch):
        self.log("train_loss", loss := self.loss(batch), on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.3)

    def loss_by_hand(self, data):
        tokens = torch.tensor([data.tokenizer.start_id, *data.corpus.validation.tolist()])
        return -self.table.weight.double().log_softmax(1)[tokens[:-1], tokens[1:]].mean().item()


@pytest.mark.parametrize("context", [None, 1, 7])
def test_a_plain_module_learns_and_logs_the_exact_validation_loss(context, recwarn):
    data = heldout.TextDataModule(Path("short.txt"), batch_size=3, context=context)
    module, trainer = Bigram(data.tokenizer.size), own_trainer(max_steps=5, val_check_interval=5)
    before = module.loss_by_hand(data)
    trainer.fit(module, data)
    found = trainer.callback_metrics["val_loss"].item()
    assert found == pytest.approx(module.loss_by_hand(data), abs=1e-5)
    assert found < before - 0.1
    assert not [each for each in recwarn if "batch_size" in str(each.message)]
    batch = next(iter(data.train_dataloader()))
    assert batch.inputs.shape == batch.targets.shape == (3, context or 64)


def test_a_trainer_goes_on_from_a_language_module_to_a_plain_one():
    (module, data), trainer = parts(), own_trainer()
    trainer.validate(module, data, verbose=False)
    plain = Bigram(data.tokenizer.size)
    [found] = trainer.validate(plain, data, verbose=False)
    assert found == {"val_loss": pytest.approx(plain.loss_by_hand(data), abs=1e-5)}


ON_THREE_RANKS = """
import pathlib, torch, heldout
from support import own_trainer
from training.test_datamodule import Bigram

trainer = own_trainer(devices=3, strategy="ddp")
for context in (7, 500):  # the second has fewer windows than there are ranks
    data = heldout.TextDataModule(pathlib.Path("short.txt"), batch_size=7, context=context)
    torch.manual_seed(0)
    module = Bigram(data.tokenizer.size)
    [found] = trainer.validate(module, data, verbose=False)
    assert abs(found["val_loss"] - module.loss_by_hand(data)) < 1e-5
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_a_plain_modules_loss_is_exact_on_three_ranks():
    tests = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})"
    Path("script.py").write_text(tests + ON_THREE_RANKS)
    finish([sys.executable, "script.py"])


@given(st.integers(5, 200), st.integers(1, 40), st.integers(1, 4), st.integers(1, 5))
def test_all_ranks_get_equally_many_batches_and_none_is_empty(tokens, window, rows, ranks):
    spans = plan_spans([tokens], window, max(1, window // 2))
    shards = [shard_spans(spans, rows, rank, ranks) for rank in range(ranks)]
    assert len(set(map(len, shards))) == 1
    batches = [batch for shard in shards for batch in shard]
    assert min((batch[:, 2] - batch[:, 1]).sum() for batch in batches) > 0
    scored = [at for _, first, end in np.concatenate(batches) for at in range(first, end)]
    assert sorted(scored) == list(range(tokens))


def test_a_language_module_trains_on_the_given_context_if_its_net_can():
    module, _ = parts()
    data = heldout.TextDataModule(Path("short.txt"), module.tokenizer, 4, context=5)
    own_trainer(max_steps=2).fit(module, data)
    assert module.training_metrics.total.tokens == 2 * 4 * 5
    data = heldout.TextDataModule(Path("short.txt"), module.tokenizer, context=17)
    with pytest.raises(heldout.HeldoutError, match="context=17"):
        own_trainer(max_steps=1).fit(module, data)


def test_a_list_and_a_dataset_give_the_same_text():
    datasets = pytest.importorskip("datasets")
    documents = [prose(2, seed) for seed in range(40)]
    table = datasets.Dataset.from_dict({"title": ["a"] * 40, "story": documents})
    listed = heldout.TextDataModule(documents, split=[0.8, 0.1, 0.1])
    tabled = heldout.TextDataModule(table, column="story", split=[0.8, 0.1, 0.1])
    assert listed.hparams == tabled.hparams
    text = "".join(split.read() for split in tabled.corpus.splits.values())
    assert (len(tabled.corpus.splits), sorted(text.split())) == (
        3,
        sorted("".join(documents).split()),
    )


@pytest.mark.corpora
def test_a_named_corpus_gets_the_commands_tokenizer():
    assert heldout.TextDataModule("wikitext-2").tokenizer.kind == "word"


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ({"data": "short.txt"}, "Path"),
        ({"data": "Once upon a time"}, "list of strings"),
        ({"data": "wikitext2"}, "wikitext-2"),
        ({"data": iter(["a"])}, "list of strings"),
        ({"data": [1, 2]}, "strings"),
        ({"data": ["short.txt"]}, '{"path": [...]}'),
        ({"data": [Path("short.txt")]}, '{"path": [...]}'),
        ({"tokenizer": "gpt2"}, "tokenizer.kind"),
        ({"tokenizer": str.split}, "pretrained"),
        ({"context": 0}, "context"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"num_workers": 4}, "num_workers"),
    ],
)
def test_a_wrong_argument_is_refused_with_the_fix(arguments, fix):
    with pytest.raises(heldout.HeldoutError, match=re.escape(fix)):
        heldout.TextDataModule(**{"data": Path("short.txt")} | arguments)
